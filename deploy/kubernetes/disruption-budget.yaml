# Draining nodes takes one shard away at a time.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: replaysvc
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: replaysvc
