# Workers execute job code, so they do not receive the admin token, the database URL or the TLS key.
# They have no probe: no Service routes traffic to them, and an unresponsive worker loses its lease and its tasks.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  replicas: 3
  minReadySeconds: 10
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: &labels { app.kubernetes.io/name: millrace, app.kubernetes.io/component: worker }
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # SIGTERM drains the worker, which takes up to a run's worker.lease. Keep this period well above worker.lease.
      terminationGracePeriodSeconds: 60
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
        - name: worker
          image: millrace
          args:
            - worker
            - --name=$(POD_NAME)
            - --host=$(POD_IP)
            - --set=worker.threads=$(CORES)
          envFrom:
            - configMapRef: { name: millrace }
            - secretRef: { name: millrace-s3 }
          env:
            - name: POD_NAME
              valueFrom: { fieldRef: { fieldPath: metadata.name } }
            - name: POD_IP
              valueFrom: { fieldRef: { fieldPath: status.podIP } }
            # Without a CPU limit, Node would count every core of the machine.
            - name: CORES
              valueFrom: { resourceFieldRef: { resource: requests.cpu } }
            - name: MILLRACE_WORKER_TOKEN
              valueFrom: { secretKeyRef: { name: millrace-tokens, key: worker } }
          resources:
            requests: { cpu: "2", memory: 4Gi }
            limits: { memory: 4Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tls, mountPath: /etc/millrace/tls, readOnly: true }
            - { name: state, mountPath: /var/lib/millrace }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: tls, secret: { secretName: millrace-tls, items: [{ key: ca.crt, path: ca.crt }] } }
        - { name: state, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: workers
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: millrace, app.kubernetes.io/component: worker }
