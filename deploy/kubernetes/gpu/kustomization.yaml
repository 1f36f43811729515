apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - name: .*  # matches the image whatever newName the base sets
    newTag: 0.3.0-cuda
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: convserve
      spec:
        strategy:  # a surge pod would stay pending unless the cluster had a spare GPU
          rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: convserve
                resources:
                  requests: {cpu: "2", memory: 4Gi}
                  limits: {cpu: "2", memory: 6Gi, nvidia.com/gpu: 1}
