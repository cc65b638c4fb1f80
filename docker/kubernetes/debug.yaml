# For `kubectl debug --custom`: see docs/kubernetes.md.
imagePullPolicy: IfNotPresent
securityContext:
  runAsUser: 0
  runAsNonRoot: false
  capabilities:
    drop: [ALL]
    add: [BPF, PERFMON, SYS_PTRACE, DAC_READ_SEARCH, CHECKPOINT_RESTORE, SYSLOG]
  seccompProfile: { type: Unconfined }
