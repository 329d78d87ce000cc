# Two coordinators and three workers. docs/operations.md lists the four Secrets that they need.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: millrace
resources:
  - namespace.yaml
  - coordinators.yaml
  - workers.yaml
images:
  - name: millrace
    newTag: 0.2.0
configMapGenerator:
  - name: millrace
    literals:
      - MILLRACE_STATE_STORAGE=s3://millrace/state
      - MILLRACE_SERVER=https://coordinator-0.coordinators.millrace.svc:7420,https://coordinator-1.coordinators.millrace.svc:7420
      - NODE_EXTRA_CA_CERTS=/etc/millrace/tls/ca.crt
