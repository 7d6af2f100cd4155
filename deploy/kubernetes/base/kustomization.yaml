# One host for each replica. The folders beside this one add an image, a model and devices.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [server.yaml]
