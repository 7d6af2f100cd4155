# A v5e-16 on GKE: four ct5lp-hightpu-4t nodes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [slice.yaml]
images:
  - {name: jaxinfer, newName: registry.example.com/jaxinfer, newTag: tpu}
