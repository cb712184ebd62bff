# Tells the endpoint picker of the Gateway API Inference Extension, or of llm-d, which of our gauges
# to route on. Give it this file as its configuration. llm-d takes this apiVersion, and its own.
apiVersion: inference.networking.x-k8s.io/v1alpha1
kind: EndpointPickerConfig
plugins:
  - type: queue-scorer
  - type: kv-cache-utilization-scorer
  - type: prefix-cache-scorer
  - type: metrics-data-source
  - type: core-metrics-extractor
    parameters:
      defaultEngine: bitsift
      engineConfigs:
        - name: bitsift
          queuedRequestsSpec: bitsift_requests_waiting
          runningRequestsSpec: bitsift_requests_running
          kvUsageSpec: bitsift_kv_cache_usage_ratio
          loraSpec: ""
          cacheInfoSpec: ""
schedulingProfiles:
  - name: default
    plugins:
      - pluginRef: queue-scorer
        weight: 2
      - pluginRef: kv-cache-utilization-scorer
        weight: 2
      - pluginRef: prefix-cache-scorer
        weight: 3
