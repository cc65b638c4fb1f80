# Where profiles go. One of these two is required.
# An OTLP/gRPC URL: http:// for plain text, https:// for TLS.
endpoint: ""
# Or exporters as in stacktap's configuration, by id. Each gets every profile.
exporters: {}

# The `stacktap` block.
receiver:
  docker: { enabled: false }
# By id. They are applied in the order of their ids.
processors: {}
logLevel: info

# `make images` builds it. Push it to a registry of your own.
image:
  repository: stacktap
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# docs/privileges.md says what each is for.
capabilities: [BPF, PERFMON, SYS_PTRACE, DAC_READ_SEARCH, CHECKPOINT_RESTORE, SYSLOG]
# Debian and Ubuntu nodes need SYS_ADMIN, unless their kernel.perf_event_paranoid is set to 2 or less.
# Linux 5.10 needs SYS_RESOURCE.
extraCapabilities: []
seccompProfile: { type: Unconfined }
appArmorProfile: { type: Unconfined }
seLinuxOptions: { type: spc_t }

resources:
  requests: { cpu: 20m, memory: 64Mi }
  limits: { cpu: 500m, memory: 256Mi }

# Probes and metrics. In a cluster without IPv4, the address is "[::]".
health: { address: 0.0.0.0, port: 13190 }

# If empty, the chart makes a class of this value, which never evicts another pod.
priorityClassName: ""
priority: 1000

tolerations: [{ operator: Exists }]
nodeSelector: { kubernetes.io/os: linux }
affinity: {}
maxUnavailable: 10%
podAnnotations: {}
podLabels: {}

# For secrets and certificates. Any value above may refer to a variable as ${env:NAME}.
env: []
envFrom: []
volumes: []
volumeMounts: []
