# stacktap beside one application. It sees this pod only, and needs no access to the API server.
apiVersion: v1
kind: Pod
metadata:
  name: orders
spec:
  shareProcessNamespace: true
  automountServiceAccountToken: false
  # As a sidecar it starts before the application, and flushes after that has ended.
  initContainers:
    - name: stacktap
      image: stacktap
      imagePullPolicy: IfNotPresent
      restartPolicy: Always
      args: [run, --config=/etc/stacktap/stacktap.yaml]
      env:
        - name: POD
          valueFrom: { fieldRef: { fieldPath: metadata.name } }
        - name: NAMESPACE
          valueFrom: { fieldRef: { fieldPath: metadata.namespace } }
        - name: OTEL_RESOURCE_ATTRIBUTES
          value: k8s.pod.name=$(POD),k8s.namespace.name=$(NAMESPACE)
      resources:
        requests: { cpu: 10m, memory: 48Mi }
        limits: { memory: 128Mi }
      securityContext:
        runAsUser: 0
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
          add: [BPF, PERFMON, SYS_PTRACE, DAC_READ_SEARCH, CHECKPOINT_RESTORE, SYSLOG]
        seccompProfile: { type: Unconfined }
      volumeMounts: [{ name: stacktap, mountPath: /etc/stacktap, readOnly: true }]
  containers:
    - name: orders
      image: stacktap-demo-orders
      imagePullPolicy: IfNotPresent
      env: [{ name: OTEL_SERVICE_NAME, value: orders }]
      # Not root, which could take over the sidecar's process.
      securityContext: { runAsUser: 65534 }
  volumes: [{ name: stacktap, configMap: { name: stacktap-sidecar } }]
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: stacktap-sidecar
data:
  stacktap.yaml: |
    receivers:
      stacktap:
        docker: { enabled: false }
        kubernetes: { enabled: false }
    exporters:
      otlp_grpc: { endpoint: "http://gateway.observability:4317" }
    service:
      pipelines:
        profiles: { receivers: [stacktap], exporters: [otlp_grpc] }
