# sudo otelcol-stacktap --feature-gates=+service.profilesSupport --config otel-config/collector-stacktap.yaml
# Profiles this host from inside the Collector. Replace `debug` with your backend's exporter.
receivers:
  stacktap:
    frequency: 19
    collection_interval: 10s

exporters:
  debug:

service:
  pipelines:
    profiles:
      receivers: [stacktap]
      exporters: [debug]
