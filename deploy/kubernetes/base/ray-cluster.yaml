apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: dynamo-mm
  annotations:
    # KubeRay's own `ray start` would open a dashboard and ask clouds' metadata addresses.
    ray.io/overwrite-container-cmd: "true"
spec:
  rayVersion: 2.61.0
  # Without it, a new image or argument restarts nothing.
  upgradeStrategy: {type: Recreate}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 120
    env:
      - &auth-mode {name: RAY_AUTH_MODE, value: token}
      - &token
        name: RAY_AUTH_TOKEN
        valueFrom:
          secretKeyRef: {name: dynamo-mm, key: ray-token}
      # Despite its name, this makes the autoscaler find the head on the pod's loopback.
      - {name: RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER, value: "0"}
    securityContext: &unprivileged
      allowPrivilegeEscalation: false
      capabilities:
        drop: [ALL]

  # The head runs Ray and the supervisor. No request passes through it.
  headGroupSpec:
    # `ray start` never runs, but the autoscaler reads these. Keep them equal to the arguments.
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        securityContext: &as-a-user
          runAsNonRoot: true
          runAsUser: 1000
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: {type: RuntimeDefault}
        # Above the 60 s that a node waits for its work.
        terminationGracePeriodSeconds: &grace 90
        containers:
          - name: head
            image: &image dynamo-mm
            imagePullPolicy: IfNotPresent
            command: &command [dynamo-mm]
            args:
              - head
              - --node-ip=$(POD_IP)
              - --cpus=0
              - --gpus=0
              - --
              - dynamo-mm
              - serve
              - --ray-address=$(POD_IP)
              - --host=0.0.0.0
              # Below the volume's top, which belongs to root and so cannot be made private.
              - --state-dir=/state/store
              - --frontends=2
              - --frontend-labels=pool=frontends
              - --labels=pool=workers
              # All of a worker pod's cores, so that each worker gets a pod of its own.
              - --threads=4
            env:
              - *auth-mode
              - *token
              - &pod-ip
                name: POD_IP
                valueFrom:
                  fieldRef: {fieldPath: status.podIP}
              - name: DYNAMO_MM_API_KEY
                valueFrom:
                  secretKeyRef: {name: dynamo-mm, key: api-key}
              - &hub-token
                name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: dynamo-mm, key: hf-token, optional: true}
            ports:
              - {name: gcs-server, containerPort: 6379}
            startupProbe:
              tcpSocket: {port: 6379}
              periodSeconds: 2
              failureThreshold: 60
            # KubeRay's own probes would ask the dashboard.
            livenessProbe:
              tcpSocket: {port: 6379}
              failureThreshold: 6
            readinessProbe:
              tcpSocket: {port: 6379}
            resources:
              requests: {cpu: "1", memory: 4Gi}
              limits: {memory: 4Gi}
            securityContext: *unprivileged
            volumeMounts:
              - &memory-mount {name: shared-mem, mountPath: /dev/shm}
              - &models-mount {name: models, mountPath: /models}
              - {name: state, mountPath: /state}
        volumes:
          - &memory-volume
            name: shared-mem
            emptyDir: {medium: Memory, sizeLimit: 2Gi}
          - &models-volume
            name: models
            persistentVolumeClaim: {claimName: dynamo-mm-models}
          - name: state
            persistentVolumeClaim: {claimName: dynamo-mm-state}

  workerGroupSpecs:
    # One pod for each worker, whatever its role. Patches rely on this group's being the first.
    - groupName: workers
      replicas: 1
      minReplicas: 1
      maxReplicas: 16
      labels: {pool: workers}
      rayStartParams: {num-cpus: "4"}
      template:
        spec:
          automountServiceAccountToken: false
          securityContext: *as-a-user
          terminationGracePeriodSeconds: *grace
          containers:
            - name: worker
              image: *image
              imagePullPolicy: IfNotPresent
              command: *command
              # KubeRay sets RAY_ADDRESS to the head's service.
              args: [join, $(RAY_ADDRESS), --node-ip=$(POD_IP), --labels=pool=workers, --cpus=4]
              env: &node-env
                - *auth-mode
                - *token
                - *pod-ip
                - *hub-token
                - {name: DYNAMO_MM_READY_FILE, value: /tmp/worker-is-ready}
              # These two ask the node. The supervisor watches the actors on it, and replaces them.
              startupProbe: &node-has-started
                tcpSocket: {port: 6380}
                periodSeconds: 2
                failureThreshold: 60
              livenessProbe: &node-is-alive
                tcpSocket: {port: 6380}
                failureThreshold: 6
              # A worker touches the file each second, for as long as it is loaded and well.
              readinessProbe:
                exec:
                  command: [sh, -c, 'find "$DYNAMO_MM_READY_FILE" -newermt "5 seconds ago" | grep -q .']
                periodSeconds: 5
                failureThreshold: 2
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {memory: 16Gi}
              securityContext: *unprivileged
              volumeMounts: [*memory-mount, *models-mount]
          volumes: [*memory-volume, *models-volume]

    # As many as the head's --frontends.
    - groupName: frontends
      replicas: 2
      minReplicas: 2
      maxReplicas: 3
      labels: {pool: frontends}
      rayStartParams: {num-cpus: "0"}
      template:
        metadata:
          annotations:
            prometheus.io/scrape: "true"
            prometheus.io/port: "8000"
            prometheus.io/path: /metrics
        spec:
          automountServiceAccountToken: false
          securityContext: *as-a-user
          terminationGracePeriodSeconds: *grace
          containers:
            - name: frontend
              image: *image
              imagePullPolicy: IfNotPresent
              command: *command
              args:
                - join
                - $(RAY_ADDRESS)
                - --node-ip=$(POD_IP)
                - --labels=pool=frontends
                - --cpus=0
                - --gpus=0
              env: *node-env
              ports:
                - {name: http, containerPort: 8000}
              startupProbe: *node-has-started
              livenessProbe: *node-is-alive
              readinessProbe:
                httpGet: {path: /health, port: http}
                periodSeconds: 2
                timeoutSeconds: 5
              lifecycle:
                # The Service needs a moment to stop sending requests, which a drain would refuse.
                preStop:
                  exec:
                    command: [sleep, "5"]
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {memory: 8Gi}
              securityContext: *unprivileged
              volumeMounts: [*memory-mount, *models-mount]
          volumes: [*memory-volume, *models-volume]
