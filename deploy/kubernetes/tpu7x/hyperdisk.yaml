# These nodes cannot attach the persistent disks of GKE's default class.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: jaxinfer-cache
provisioner: pd.csi.storage.gke.io
volumeBindingMode: WaitForFirstConsumer
parameters:
  type: hyperdisk-balanced
