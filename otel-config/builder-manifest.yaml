# The Collector distribution that `make collector` builds. Paths are from the repository's root.
dist:
  name: otelcol-stacktap
  description: OpenTelemetry Collector with the stacktap receiver
  version: 0.165.0
  output_path: target/collector
receivers:
  - gomod: stacktap/receiver/collector v0.0.0
    name: stacktapreceiver
    path: receiver/collector
  - gomod: go.opentelemetry.io/collector/receiver/otlpreceiver v0.165.0
processors:
  - gomod: go.opentelemetry.io/collector/processor/memorylimiterprocessor v0.165.0
exporters:
  - gomod: go.opentelemetry.io/collector/exporter/otlpexporter v0.165.0
  - gomod: go.opentelemetry.io/collector/exporter/otlphttpexporter v0.165.0
  - gomod: go.opentelemetry.io/collector/exporter/debugexporter v0.165.0
  - gomod: github.com/open-telemetry/opentelemetry-collector-contrib/exporter/fileexporter v0.165.0
