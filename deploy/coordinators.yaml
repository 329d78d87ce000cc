# Both coordinators report ready, and clients use both names. With /readyz as the readiness probe, the standby would
# never be ready: a rollout would block indefinitely, and the disruption budget would prevent eviction of the leader.
apiVersion: v1
kind: Service
metadata:
  name: coordinators
spec:
  clusterIP: None
  # A new pod can become the leader before its first probe, so workers must already be able to resolve its name.
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: millrace, app.kubernetes.io/component: coordinator }
  ports:
    - { name: https, port: 7420 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: coordinator
spec:
  serviceName: coordinators
  replicas: 2
  podManagementPolicy: Parallel
  # A new version that fails at start-up stops the rollout before the other coordinator is replaced.
  minReadySeconds: 15
  selector:
    matchLabels: &labels { app.kubernetes.io/name: millrace, app.kubernetes.io/component: coordinator }
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      # A Service named millrace would otherwise inject MILLRACE_* variables, which Millrace would read as settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: { matchLabels: *labels }
      containers:
        - name: coordinator
          image: millrace
          args:
            - server
            - --host=0.0.0.0
            - --tls-cert=/etc/millrace/tls/tls.crt
            - --tls-key=/etc/millrace/tls/tls.key
            - --set=coordinator.executes=false
          ports:
            - { name: https, containerPort: 7420 }
          envFrom:
            - configMapRef: { name: millrace }
            - secretRef: { name: millrace-s3 }
          env:
            - name: MILLRACE_STATE_URL
              valueFrom: { secretKeyRef: { name: millrace-database, key: url } }
            - name: MILLRACE_TOKEN
              valueFrom: { secretKeyRef: { name: millrace-tokens, key: admin } }
            - name: MILLRACE_WORKER_TOKEN
              valueFrom: { secretKeyRef: { name: millrace-tokens, key: worker } }
            - name: MILLRACE_INGEST_TOKEN
              valueFrom: { secretKeyRef: { name: millrace-tokens, key: ingest } }
          startupProbe:
            httpGet: &health { path: /healthz, port: https, scheme: HTTPS }
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe: { httpGet: *health, periodSeconds: 5, timeoutSeconds: 3 }
          livenessProbe: { httpGet: *health, periodSeconds: 10, timeoutSeconds: 5 }
          resources:
            requests: { cpu: 500m, memory: 1Gi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tls, mountPath: /etc/millrace/tls, readOnly: true }
            - { name: state, mountPath: /var/lib/millrace }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: tls, secret: { secretName: millrace-tls, defaultMode: 0440 } }
        - { name: state, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: coordinators
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: millrace, app.kubernetes.io/component: coordinator }
