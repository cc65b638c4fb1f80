# /usr/share/doc/stacktap/configuration.md has every key.
receivers:
  stacktap:

exporters:
  otlp_grpc:
    # Set in /etc/default/stacktap: an http:// or https:// URL.
    endpoint: "${env:OTEL_EXPORTER_OTLP_ENDPOINT}"
    # The other OTEL_EXPORTER_OTLP_ variables are not read. A token from the same file:
    # headers: { authorization: "Bearer ${env:TOKEN}" }

service:
  pipelines:
    profiles:
      receivers: [stacktap]
      exporters: [otlp_grpc]
