# One address. It balances connections, so all the calls of one gRPC channel go to one pod.
apiVersion: v1
kind: Service
metadata:
  name: bitsift
spec:
  selector:
    app.kubernetes.io/name: bitsift
  ports:
    - name: grpc
      port: 50051
      targetPort: grpc
      appProtocol: kubernetes.io/h2c
    - name: http
      port: 8000
      targetPort: http
---
# Every ready pod's address, for clients and proxies that balance each call.
apiVersion: v1
kind: Service
metadata:
  name: bitsift-replicas
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: bitsift
  ports:
    - name: grpc
      port: 50051
      targetPort: grpc
      appProtocol: kubernetes.io/h2c
