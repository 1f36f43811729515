apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: convserve
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: convserve}
