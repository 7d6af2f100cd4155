# Four TPU7x chips on GKE: one tpu7x-standard-4t node.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../tpu, hyperdisk.yaml]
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
              cloud.google.com/gke-tpu-accelerator: tpu7x
              cloud.google.com/gke-tpu-topology: 2x2x1
            containers:
              - name: server
                resources:
                  limits: {google.com/tpu: 4}
  - target: {kind: StatefulSet}
    patch: |
      - {op: add, path: /spec/volumeClaimTemplates/0/spec/storageClassName, value: jaxinfer-cache}
