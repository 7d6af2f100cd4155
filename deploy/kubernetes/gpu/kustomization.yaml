# One NVIDIA GPU of 24 GB or more.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - {name: jaxinfer, newName: registry.example.com/jaxinfer, newTag: gpu}
patches:
  - patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata:
        name: jaxinfer
      spec:
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists}
            containers:
              - name: server
                args: [Qwen/Qwen3-8B, --max-model-len=8192]
                resources:
                  requests: {cpu: 4, memory: 16Gi}
                  limits: {nvidia.com/gpu: 1}
                volumeMounts:
                  - {name: shm, mountPath: /dev/shm}  # NCCL needs it for several GPUs
            volumes:
              - {name: shm, emptyDir: {medium: Memory}}
