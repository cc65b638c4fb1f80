# `make demo` builds the images and starts this. `COMPOSE_PROFILES=grafana make demo` adds Pyroscope and Grafana.
name: stacktap-demo

x-confined: &confined
  pull_policy: never
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-shop: &shop
  <<: *confined
  stop_signal: SIGKILL

services:
  stacktap:
    <<: *confined
    image: stacktap
    command: [run, --config=/etc/demo/stacktap.yaml]
    environment: { PROJECT: "${COMPOSE_PROJECT_NAME}" }
    pid: host
    network_mode: service:collector
    cap_add: [BPF, PERFMON, SYS_PTRACE, DAC_READ_SEARCH, CHECKPOINT_RESTORE, SYSLOG]
    security_opt: ["no-new-privileges:true", "apparmor:unconfined", "label:disable"]
    stop_grace_period: 30s
    volumes:
      - ./demo:/etc/demo:ro,z
      - /var/run/docker.sock:/var/run/docker.sock:ro

  collector:
    <<: *confined
    image: otelcol-stacktap
    command: --config=/etc/demo/collector.yaml ${COMPOSE_PROFILES:+--config=/etc/demo/collector-grafana.yaml}
    # stacktap's viewer, in the network that the two share.
    ports: ["127.0.0.1:${VIEWER_PORT:-7117}:7117"]
    volumes:
      - ./demo:/etc/demo:ro,z
      - profiles:/profiles

  orders: { <<: *shop, image: stacktap-demo-orders }
  cart: { <<: *shop, image: stacktap-demo-cart }
  search: { <<: *shop, image: stacktap-demo-search }
  thumbnails: { <<: *shop, image: stacktap-demo-thumbnails }
  shoppers:
    <<: *shop
    image: stacktap-demo-orders
    command: [python3, /app/shoppers.py, orders, cart, search, thumbnails]
    depends_on: [orders, cart, search, thumbnails]
    labels: { stacktap/profile: "false" }

  pyroscope:
    profiles: [grafana]
    image: grafana/pyroscope:2.2.1
    # The second flag turns the dots in labels into `_`. This Grafana is not offered names with a dot.
    command: [-config.file=/etc/pyroscope/config.yaml, -validation.disable-label-sanitization=false]

  grafana:
    profiles: [grafana]
    image: grafana/grafana:12.2.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Editor
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    volumes: ["./demo/grafana:/etc/grafana/provisioning/datasources:ro,z"]

volumes:
  profiles:
