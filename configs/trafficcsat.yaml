# The recommended detector: it trains against padded, delayed and added packets.
model:
  class_path: TrafficCSAT
  init_args:
    false_alarm_target: 0.005
