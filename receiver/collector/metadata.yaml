display_name: stacktap Receiver
type: stacktap

status:
  class: receiver
  stability:
    alpha: [profiles]
  distributions: []
  unsupported_platforms: [darwin, windows]

telemetry:
  metrics:
    receiver_stacktap_restarts:
      enabled: true
      stability: alpha
      description: Times that stacktap was started again after it had ended by itself.
      unit: "{restart}"
      sum:
        value_type: int
        monotonic: true
