# For hosts on which CAP_BPF and CAP_PERFMON are unknown or not enough: see docs/privileges.md.
services:
  stacktap:
    cap_add: !override [SYS_ADMIN, SYS_PTRACE, DAC_READ_SEARCH, SYSLOG]
