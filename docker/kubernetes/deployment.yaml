apiVersion: apps/v1
kind: Deployment
metadata:
  name: bitsift
spec:
  # No count of replicas: applying this again would undo the autoscaler's.
  selector:
    matchLabels:
      app.kubernetes.io/name: bitsift
  strategy:
    # An update needs one spare GPU.
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: bitsift
    spec:
      # Services named bitsift* would otherwise set BITSIFT_* variables, which are the flags' names.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # Longer than the drain delay and the grace time together.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: bitsift
          image: bitsift:cuda
          env:
            - name: BITSIFT_MODEL
              value: HuggingFaceTB/SmolLM2-135M-Instruct
            - name: BITSIFT_QUANTIZE
              value: int8
            - name: BITSIFT_LOG_FORMAT
              value: json
            # A pod gets SIGTERM before every node has stopped sending calls to it.
            - name: BITSIFT_DRAIN_DELAY_SECONDS
              value: "10"
            - name: BITSIFT_GRACE_SECONDS
              value: "25"
            - name: BITSIFT_API_KEY
              valueFrom:
                secretKeyRef:
                  name: bitsift
                  key: api-key
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  name: bitsift
                  key: hf-token
                  optional: true
          ports:
            - name: grpc
              containerPort: 50051
            - name: http
              containerPort: 8000
          # The gRPC port opens once the model is loaded, and a download may take long.
          startupProbe:
            grpc:
              port: 50051
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 360
          readinessProbe:
            grpc:
              port: 50051
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            grpc:
              port: 50051
              service: liveness
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            requests:
              cpu: "4"
              memory: 16Gi
            limits:
              memory: 16Gi
              nvidia.com/gpu: 1
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: models
              mountPath: /var/cache/bitsift
      volumes:
        # With a shared volume here, the replicas download a model once.
        - name: models
          emptyDir: {}
