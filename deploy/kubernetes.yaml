# Three gateways that share their limits through one Redis. docs/deploying.md creates the Secrets.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tidegate
data:
  tidegate.toml: |
    [server]
    listen = "0.0.0.0:8787"
    redis_env = "REDIS_URL"
    keys = "/etc/tidegate/keys/keys.toml"

    [providers.openai]
    kind = "openai"
    base_url = "https://api.openai.com/v1"
    api_key_file = "/etc/tidegate/providers/openai"

    # Ceilings for the three replicas together. Put your own here.
    [[providers.openai.limits]]
    rpm = 500
    rpd = 10_000
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tidegate
spec:
  replicas: 3
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: { app: tidegate }
  template:
    metadata:
      labels: { app: tidegate }
    spec:
      # The preStop sleep, the 10 minutes that calls in flight get, and some to spare.
      terminationGracePeriodSeconds: 630
      automountServiceAccountToken: false
      # Otherwise the Services would set variables that start with TIDEGATE_.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: tidegate }
      containers:
        - name: tidegate
          image: tidegate:0.1.0
          args: [serve, --config, /etc/tidegate/config/tidegate.toml, --log-format, json]
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: { name: tidegate-redis, key: password }
            - name: REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@tidegate-redis:6379
          ports:
            - { name: http, containerPort: 8787 }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 3
          lifecycle:
            # Calls keep arriving until every node has heard that the pod is leaving.
            preStop:
              exec:
                command: [sleep, "10"]
          resources:
            requests: { cpu: 250m, memory: 256Mi }
            # Twice `max_body_memory`, for the copies that translation makes, and some to spare.
            limits: { memory: 1536Mi }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          # Whole volumes: a file mounted with subPath never sees an update.
          volumeMounts:
            - { name: config, mountPath: /etc/tidegate/config, readOnly: true }
            - { name: keys, mountPath: /etc/tidegate/keys, readOnly: true }
            - { name: providers, mountPath: /etc/tidegate/providers, readOnly: true }
            - { name: data, mountPath: /var/lib/tidegate }
      volumes:
        - name: config
          configMap: { name: tidegate }
        - name: keys
          secret: { secretName: tidegate-keys, defaultMode: 0440 }
        - name: providers
          secret: { secretName: tidegate-providers, defaultMode: 0440 }
        - name: data
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: tidegate
spec:
  selector: { app: tidegate }
  ports:
    - { name: http, port: 8787, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tidegate
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: tidegate }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tidegate-redis
spec:
  serviceName: tidegate-redis
  replicas: 1
  selector:
    matchLabels: { app: tidegate-redis }
  template:
    metadata:
      labels: { app: tidegate-redis }
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: redis
          image: redis:7.2-bookworm
          args: [--requirepass, $(REDISCLI_AUTH), --appendonly, "yes", --dir, /data]
          env:
            # Under this name, the probe's redis-cli finds it too.
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: { name: tidegate-redis, key: password }
          ports:
            - { name: redis, containerPort: 6379 }
          readinessProbe:
            exec:
              command: [sh, -c, redis-cli ping | grep -q PONG]
            periodSeconds: 5
            timeoutSeconds: 3
          resources:
            requests: { cpu: 100m, memory: 256Mi }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 5Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: tidegate-redis
spec:
  selector: { app: tidegate-redis }
  ports:
    - { name: redis, port: 6379, targetPort: redis }
