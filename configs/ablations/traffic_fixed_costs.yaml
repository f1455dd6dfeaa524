# TrafficCSAT with costs that never move.
model:
  class_path: TrafficCSAT
  init_args:
    cost_rule: fixed
