# Merged into collector.yaml under the `grafana` profile.
exporters:
  otlp_grpc/pyroscope: { endpoint: "pyroscope:4040", tls: { insecure: true } }

service:
  pipelines:
    profiles/pyroscope: { receivers: [otlp], exporters: [otlp_grpc/pyroscope] }
