# otelcol --feature-gates=+service.profilesSupport --config otel-config/collector.yaml
# Takes profiles and metrics from stacktap and logs their counts. Replace `debug` with your backend's exporter.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: localhost:4317
      http:
        endpoint: localhost:4318

exporters:
  debug:

service:
  pipelines:
    profiles:
      receivers: [otlp]
      exporters: [debug]
    metrics:
      receivers: [otlp]
      exporters: [debug]
