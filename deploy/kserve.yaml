# KServe routes the Open Inference Protocol's paths, under /v2, to this container.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: convserve
spec:
  predictor:
    minReplicas: 2
    enableServiceLinks: false
    containers:
      - name: kserve-container
        image: convserve:0.3.0
        env:
          - {name: PROTOCOL, value: v2}
          - {name: CONVSERVE_PORT, value: "8080"}
        ports:
          - {containerPort: 8080, protocol: TCP}
        resources:
          requests: {cpu: "1", memory: 256Mi}
          limits: {cpu: "1", memory: 1Gi}
        readinessProbe:
          httpGet: {path: /v2/health/ready, port: 8080}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          runAsNonRoot: true
