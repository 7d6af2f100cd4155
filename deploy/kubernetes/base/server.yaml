# A StatefulSet, so that each replica keeps its own cache, and an update needs no spare device.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: jaxinfer
spec:
  replicas: 1
  serviceName: jaxinfer
  podManagementPolicy: Parallel  # in order, a pod that never gets ready would block its own fix
  selector:
    matchLabels:
      app.kubernetes.io/name: jaxinfer
  template:
    metadata:
      labels:
        app.kubernetes.io/name: jaxinfer
    spec:
      # The preStop sleep, then --shutdown-timeout (25 s by default), then 10 s to exit.
      terminationGracePeriodSeconds: 40
      enableServiceLinks: false  # or Services would set variables named JAXINFER_* and VLLM_*
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: jaxinfer
          env:
            - name: JAXINFER_API_KEY
              valueFrom:
                secretKeyRef: {name: jaxinfer, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: jaxinfer, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          # The server is live while it loads, however long that takes, so it needs no startupProbe.
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            periodSeconds: 5
          lifecycle:
            preStop:
              sleep: {seconds: 5}  # until the Service has stopped sending requests here
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 100Gi  # the download and the converted checkpoint: twice the model's size
---
apiVersion: v1
kind: Service
metadata:
  name: jaxinfer
spec:
  selector:
    app.kubernetes.io/name: jaxinfer
  ports:
    - {name: http, port: 8000, targetPort: http}
