# Has the Prometheus Operator scrape each pod, with the key that /metrics needs.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: bitsift
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: bitsift
  podMetricsEndpoints:
    - port: http
      interval: 10s
      authorization:
        credentials:
          name: bitsift
          key: api-key
