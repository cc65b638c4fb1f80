# Merged into collector.yaml under the `grafana` profile.
exporters:
  otlp_http/pyroscope: { endpoint: "http://pyroscope:4040" }

service:
  pipelines:
    profiles/pyroscope: { receivers: [otlp], exporters: [otlp_http/pyroscope] }
