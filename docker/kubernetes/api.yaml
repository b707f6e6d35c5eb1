# The API nodes, and the settings that workers share. docs/guides/containers.md says which secrets to make.
apiVersion: v1
kind: ConfigMap
metadata: {name: trtcache}
data:
  TRTCACHE_BUCKET: s3://your-bucket/trtcache
  TRTCACHE_TEMPORAL: temporal-frontend.temporal:7233
  TRTCACHE_MAX_SIZE: 50GB
  AWS_DEFAULT_REGION: us-east-1
---
apiVersion: v1
kind: Service
metadata: {name: trtcache}
spec:
  selector: {app: trtcache-api}
  ports: [{port: 8000}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: trtcache-api}
spec:
  replicas: 2
  selector: {matchLabels: {app: trtcache-api}}
  template:
    metadata: {labels: {app: trtcache-api}}
    spec:
      enableServiceLinks: false  # or Kubernetes sets TRTCACHE_PORT to the Service's URL
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: api
          image: trtcache-api:0.2.0
          args: [serve, --signed-urls, --tokens-file=/etc/trtcache/tokens]
          envFrom: [{configMapRef: {name: trtcache}}, {secretRef: {name: trtcache-bucket}}]
          ports: [{containerPort: 8000}]
          startupProbe: {httpGet: {path: /healthz, port: 8000}, periodSeconds: 2, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /healthz, port: 8000}}
          readinessProbe: {httpGet: {path: /readyz, port: 8000}}
          resources: {requests: {cpu: "1", memory: 1Gi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tokens, mountPath: /etc/trtcache, readOnly: true}
      volumes:
        - {name: cache, emptyDir: {sizeLimit: 80Gi}}
        - {name: tokens, secret: {secretName: trtcache-tokens}}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: trtcache-prune}
spec:
  schedule: "17 3 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      template:
        spec:
          enableServiceLinks: false
          restartPolicy: Never
          securityContext: {runAsNonRoot: true, fsGroup: 10001}
          containers:
            - name: prune
              image: trtcache-api:0.2.0
              args: [prune, --unused-for=90d]
              envFrom: [{configMapRef: {name: trtcache}}, {secretRef: {name: trtcache-bucket}}]
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              volumeMounts: [{name: cache, mountPath: /cache}]
          volumes: [{name: cache, emptyDir: {}}]
