# A server of your own. Before it starts, an init container pulls the engine that loads on the node's GPU.
apiVersion: apps/v1
kind: Deployment
metadata: {name: detector}
spec:
  replicas: 1
  selector: {matchLabels: {app: detector}}
  template:
    metadata: {labels: {app: detector}}
    spec:
      nodeSelector: {nvidia.com/gpu.product: NVIDIA-L4}
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      enableServiceLinks: false
      securityContext: {fsGroup: 10001}
      initContainers:
        - name: pull
          image: trtcache-pull:0.2.0
          # This image detects the GPU, but has no TensorRT. The flags must describe the TensorRT of the server below.
          args: [pull, "detector:prod", --target-version=10.16.1.11, --cuda=12, --output=/engines/detector.engine]
          env:
            - {name: TRTCACHE_SERVER, value: "http://trtcache:8000"}
            - {name: TRTCACHE_TOKEN, valueFrom: {secretKeyRef: {name: trtcache-reader, key: token}}}
          resources: {limits: {nvidia.com/gpu: 1}}
          securityContext: {runAsNonRoot: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: engines, mountPath: /engines}]
      containers:
        - name: server
          image: your-inference-server:1.0
          resources: {limits: {nvidia.com/gpu: 1}}
          volumeMounts: [{name: engines, mountPath: /engines, readOnly: true}]
      volumes: [{name: engines, emptyDir: {}}]
