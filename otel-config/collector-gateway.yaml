# otelcol-stacktap --feature-gates=+service.profilesSupport --config otel-config/collector-gateway.yaml
# Takes profiles from a fleet of agents, without TLS or authentication, and sends them to one backend.
# For Pyroscope behind it, see docs/pipelines.md.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 0.0.0.0:4317
        # Agents connect again, and so spread over new replicas.
        keepalive:
          server_parameters: { max_connection_age: 5m, max_connection_age_grace: 1m }

processors:
  # What it refuses waits in the agents' queues.
  memory_limiter: { check_interval: 1s, limit_percentage: 80, spike_limit_percentage: 20 }

exporters:
  # Over gRPC, what Pyroscope refuses for its rate limit would be dropped. Over HTTP it is tried again.
  otlp_http:
    endpoint: ${env:BACKEND_ENDPOINT:-http://localhost:4040}

service:
  pipelines:
    profiles:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http]
