# KServe fetches the model and runs the pods. The runtime is never picked automatically, since its
# v2 is over gRPC alone.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: bitsift
spec:
  annotations:
    prometheus.kserve.io/port: "8000"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - name: huggingface
      autoSelect: false
    - name: gguf
      autoSelect: false
  protocolVersions: [grpc-v2]
  containers:
    - name: kserve-container
      image: bitsift:cuda
      args: [serve, /mnt/models, "--name={{.Name}}"]
      env:
        - name: BITSIFT_LOG_FORMAT
          value: json
        # Together within a pod's default of 30 s.
        - name: BITSIFT_DRAIN_DELAY_SECONDS
          value: "5"
        - name: BITSIFT_GRACE_SECONDS
          value: "20"
      ports:
        # This name makes KServe route HTTP/2.
        - name: h2c
          containerPort: 50051
          protocol: TCP
      readinessProbe:
        grpc:
          port: 50051
        timeoutSeconds: 3
      resources:
        requests:
          cpu: "4"
          memory: 16Gi
        limits:
          cpu: "4"
          memory: 16Gi
          nvidia.com/gpu: 1
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
