# A v5e-8 on GKE: one ct5lp-hightpu-8t node.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - {name: jaxinfer, newName: registry.example.com/jaxinfer, newTag: tpu}
patches:
  - patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata:
        name: jaxinfer
      spec:
        template:
          spec:
            nodeSelector:
              cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice
              cloud.google.com/gke-tpu-topology: 2x4
            containers:
              - name: server
                args: [Qwen/Qwen3-8B, --max-model-len=8192]
                env:
                  - {name: TPU_WORKER_HOSTNAMES, value: localhost}  # no other host to wait for
                resources:
                  limits: {google.com/tpu: 8}  # a pod must take all of its node's chips
