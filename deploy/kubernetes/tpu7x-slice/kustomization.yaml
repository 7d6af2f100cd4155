# Eight TPU7x chips on GKE: two tpu7x-standard-4t nodes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../tpu-slice]
patches:
  - patch: |
      apiVersion: leaderworkerset.x-k8s.io/v1
      kind: LeaderWorkerSet
      metadata:
        name: jaxinfer-slice
      spec:
        leaderWorkerTemplate:
          size: 2
          leaderTemplate: &pod
            spec:
              nodeSelector:
                cloud.google.com/gke-tpu-accelerator: tpu7x
                cloud.google.com/gke-tpu-topology: 2x2x2
          workerTemplate: *pod
