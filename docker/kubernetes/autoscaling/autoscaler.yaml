# Needs the pods' metrics in the custom metrics API. prometheus-adapter's default rules do that.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: bitsift
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: bitsift
  minReplicas: 1
  maxReplicas: 4
  # The metric that asks for more replicas wins.
  metrics:
    - type: Pods
      pods:
        metric:
          name: bitsift_requests_waiting
        target:
          type: AverageValue
          averageValue: "4"
    # The queue is empty whenever there are enough replicas, so alone it would remove busy ones.
    # This is three quarters of --max-batch.
    - type: Pods
      pods:
        metric:
          name: bitsift_requests_running
        target:
          type: AverageValue
          averageValue: "48"
  behavior:
    scaleDown:
      policies:
        - type: Pods
          value: 1
          periodSeconds: 120
