# One pod on each host of a slice. The leader pod is process 0, the only one that serves HTTP.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: jaxinfer-slice  # the controller makes a headless Service of this name
  annotations:
    leaderworkerset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool
spec:
  replicas: 1  # slices
  startupPolicy: LeaderCreated  # the leader is not ready until the workers have joined it
  leaderWorkerTemplate:
    size: 4  # hosts
    restartPolicy: RecreateGroupOnPodRestart  # no process can join a slice that is running
    workerTemplate:
      spec: &pod
        nodeSelector:
          cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice
          cloud.google.com/gke-tpu-topology: 4x4
        serviceAccountName: jaxinfer
        # The preStop sleep, then --shutdown-timeout (25 s by default), then 10 s to exit.
        terminationGracePeriodSeconds: 40
        enableServiceLinks: false  # or Services would set variables named JAXINFER_* and VLLM_*
        automountServiceAccountToken: false
        securityContext:
          runAsNonRoot: true
          seccompProfile: {type: RuntimeDefault}
        volumes:
          - {name: cache, emptyDir: {}}
          - {name: tmp, emptyDir: {}}
        containers:
          - &server
            name: server
            image: jaxinfer
            args:
              - gs://my-bucket/qwen3-32b
              - --served-model-name=Qwen/Qwen3-32B
              - --coordinator=$(LWS_LEADER_ADDRESS):8482
              - --num-processes=$(LWS_GROUP_SIZE)
              - --process-id=$(LWS_WORKER_INDEX)
            env:
              - {name: JAX_COMPILATION_CACHE_DIR, value: gs://my-bucket/compiled}
              - name: JAXINFER_API_KEY
                valueFrom:
                  secretKeyRef: {name: jaxinfer, key: api-key}
            resources:
              limits: {google.com/tpu: 4}
            lifecycle:
              preStop:
                sleep: {seconds: 5}  # on workers too, since SIGTERM to any host drains the server
            securityContext:
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities: {drop: [ALL]}
            volumeMounts:
              - {name: cache, mountPath: /cache}
              - {name: tmp, mountPath: /tmp}
    # The same pod, with a port and probes. Workers need none: all exit when a host falls silent.
    leaderTemplate:
      spec:
        <<: *pod
        containers:
          - <<: *server
            ports:
              - {name: http, containerPort: 8000}
            livenessProbe:
              httpGet: {path: /health/live, port: http}
              timeoutSeconds: 5
              failureThreshold: 6
            readinessProbe:
              httpGet: {path: /health, port: http}
              timeoutSeconds: 5
              periodSeconds: 5
---
apiVersion: v1
kind: Service
metadata:
  name: jaxinfer
spec:
  selector:
    leaderworkerset.sigs.k8s.io/name: jaxinfer-slice
    leaderworkerset.sigs.k8s.io/worker-index: "0"
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Its Workload Identity must be allowed to read and write the bucket.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: jaxinfer
