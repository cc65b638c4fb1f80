# otelcol --feature-gates=+service.profilesSupport --config otel-config/collector.yaml
# Takes profiles from stacktap and logs their counts. Replace `debug` with your backend's exporter.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: localhost:4317

exporters:
  debug:

service:
  pipelines:
    profiles:
      receivers: [otlp]
      exporters: [debug]
