# Two daemons, of which one streams and the other stands by. Fill in each YOUR_..., then see docs/install.md.

apiVersion: v1
kind: ConfigMap
metadata:
  name: optail
  labels:
    app.kubernetes.io/name: optail
data:
  # Any key of config/optail.toml. The Secret `optail` holds passwords, as OPTAIL_* variables.
  optail.toml: |
    name = "optail"
    uri = "mongodb://YOUR_MONGODB_HOST:27017"
    kafka = ["YOUR_KAFKA_HOST:9092"]
    pool = "standby"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: optail
  labels:
    app.kubernetes.io/name: optail
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: optail
  template:
    metadata:
      labels:
        app.kubernetes.io/name: optail
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      automountServiceAccountToken: false
      # A Service whose name begins with optail would add OPTAIL_* variables.
      enableServiceLinks: false
      # optail releases its tasks to the pool and exits within 20 s.
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: optail
      containers:
        - name: optail
          image: YOUR_REGISTRY/optail:YOUR_TAG
          args:
            - run
            - --config=/etc/optail/optail.toml
            - --http=0.0.0.0:9464
            - --log-format=json
          env:
            # Not a flag, so that commands under `kubectl exec` find the daemon too.
            - name: OPTAIL_STATE_DIR
              value: /var/lib/optail
          envFrom:
            - secretRef:
                name: optail
                optional: true
          ports:
            - name: http
              containerPort: 9464
          # About the process alone: a restart does not fix an outage of MongoDB or Kafka.
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 250m
              memory: 256Mi
            limits:
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: settings
              mountPath: /etc/optail
              readOnly: true
            - name: state
              mountPath: /var/lib/optail
      volumes:
        - name: settings
          configMap:
            name: optail
        # A pool's checkpoint is in Kafka, so nothing here has to outlast the pod.
        - name: state
          emptyDir: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: optail
  labels:
    app.kubernetes.io/name: optail
spec:
  maxUnavailable: 1
  # An outage of MongoDB or Kafka makes pods unready, and must not hold up the drain of a node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: optail
