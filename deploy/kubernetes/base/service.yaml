apiVersion: v1
kind: Service
metadata:
  name: convserve
spec:
  selector: {app: convserve}
  ports:
    - {name: http, port: 80, targetPort: http}
