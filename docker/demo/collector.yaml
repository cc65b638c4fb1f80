receivers:
  otlp:
    protocols:
      grpc: { endpoint: "127.0.0.1:4317" }

exporters:
  debug:
  file:
    path: /profiles/demo.otlp
    format: proto
    rotation: { max_megabytes: 20, max_backups: 1 }

service:
  pipelines:
    profiles: { receivers: [otlp], exporters: [debug, file] }
