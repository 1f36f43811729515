apiVersion: apps/v1
kind: Deployment
metadata:
  name: convserve
spec:  # the autoscaler sets the number of replicas
  selector:
    matchLabels: {app: convserve}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app: convserve}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      automountServiceAccountToken: false
      # Kubernetes would set CONVSERVE_PORT to the Service's address, and the server reads that name.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 20  # the server drains by itself, and exits within 15 s
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: convserve}
      containers:
        - name: convserve
          image: convserve
          ports:
            - {name: http, containerPort: 8000}
          resources:  # one worker for each CPU of the limit
            requests: {cpu: "1", memory: 256Mi}
            limits: {cpu: "1", memory: 1Gi}
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 1
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 15
            timeoutSeconds: 5
            failureThreshold: 6  # lets gunicorn's own timeout restart a hung worker first
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
