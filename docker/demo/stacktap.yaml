receivers:
  stacktap:
    frequency: 97
    collection_interval: 3s
    # Without this rule it would profile the whole host.
    targets:
      include: [{ docker.compose.project: "${env:PROJECT}" }]

exporters:
  otlp_grpc: { endpoint: "127.0.0.1:4317", tls: { insecure: true } }
  # The container's root is read-only.
  viewer: { endpoint: "0.0.0.0:7117", storage: { directory: none } }

service:
  pipelines:
    profiles: { receivers: [stacktap], exporters: [otlp_grpc, viewer] }
