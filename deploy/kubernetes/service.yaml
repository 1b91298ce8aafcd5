# Gives shard N the address replaysvc-N.replaysvc:7411. Shards hold different data, so nothing balances them.
apiVersion: v1
kind: Service
metadata:
  name: replaysvc
  labels:
    app.kubernetes.io/name: replaysvc
spec:
  clusterIP: None
  # A recovering shard keeps its name, so that no cached "no such host" delays its return.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: replaysvc
  ports:
    - {name: grpc, port: 7411, targetPort: grpc}
    - {name: http, port: 7412, targetPort: http}
