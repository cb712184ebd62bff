# The replicas of ../deployment.yaml, as a back end that an HTTPRoute can name.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: bitsift
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: bitsift
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: bitsift-epp
    port:
      number: 9002
