# Copy the first Deployment for each kind of GPU. NVIDIA's GPU Feature Discovery sets the node's label.
apiVersion: apps/v1
kind: Deployment
metadata: {name: trtcache-worker-l4}
spec:
  replicas: 1
  selector: {matchLabels: {app: trtcache-worker-l4}}
  template:
    metadata: {labels: {app: trtcache-worker-l4}}
    spec:
      nodeSelector: {nvidia.com/gpu.product: NVIDIA-L4}
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      enableServiceLinks: false  # or Kubernetes sets TRTCACHE_PORT to the Service's URL
      terminationGracePeriodSeconds: 630
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: worker
          image: trtcache-gpu:0.2.0
          args: [worker, --no-calibrate, --max-builds=1]
          env: [{name: TRTCACHE_DRAIN_TIMEOUT, value: "600"}]
          envFrom: [{configMapRef: {name: trtcache}}, {secretRef: {name: trtcache-bucket}}]
          readinessProbe: {httpGet: {path: /readyz, port: 8000}}
          resources: {limits: {nvidia.com/gpu: 1, memory: 32Gi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: cache, mountPath: /cache}]
      volumes: [{name: cache, emptyDir: {sizeLimit: 80Gi}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: trtcache-calibrator}
spec:
  replicas: 1
  selector: {matchLabels: {app: trtcache-calibrator}}
  template:
    metadata: {labels: {app: trtcache-calibrator}}
    spec:
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: worker
          image: trtcache-api:0.2.0
          args: [worker, --no-build]
          envFrom: [{configMapRef: {name: trtcache}}, {secretRef: {name: trtcache-bucket}}]
          readinessProbe: {httpGet: {path: /readyz, port: 8000}}
          resources: {requests: {cpu: "4"}, limits: {memory: 16Gi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: cache, mountPath: /cache}]
      volumes: [{name: cache, emptyDir: {sizeLimit: 80Gi}}]
