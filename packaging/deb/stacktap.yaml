# /usr/share/doc/stacktap/configuration.md has every key.
receivers:
  stacktap:

exporters:
  # It follows the OTEL_EXPORTER_OTLP_* variables in /etc/default/stacktap.
  otlp_env:

service:
  pipelines:
    profiles:
      receivers: [stacktap]
      exporters: [otlp_env]
