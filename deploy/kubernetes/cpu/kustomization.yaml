# Any node's CPU.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - {name: jaxinfer, newName: registry.example.com/jaxinfer, newTag: cpu}
patches:
  - patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata:
        name: jaxinfer
      spec:
        template:
          spec:
            containers:
              - name: server
                args: [Qwen/Qwen3-0.6B, --max-model-len=8192]
                resources:
                  # The kernels' threads and the memory budget follow these.
                  limits: {cpu: 4, memory: 8Gi}
