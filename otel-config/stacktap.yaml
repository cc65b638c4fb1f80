# stacktap run --config otel-config/stacktap.yaml
# Sends to a Collector on this host, such as the one in collector.yaml.
receivers:
  stacktap:
    frequency: 19
    collection_interval: 10s
    events: [cpu]
    group_by: service

exporters:
  otlp_grpc:
    endpoint: ${env:COLLECTOR_ENDPOINT:-localhost:4317}
    tls:
      insecure: true

service:
  pipelines:
    profiles:
      receivers: [stacktap]
      exporters: [otlp_grpc]
