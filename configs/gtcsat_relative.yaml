# GT-CSAT with costs that steer: each moves by the logarithm of its rate over its target.
model:
  class_path: GTCSAT
  init_args:
    cost_rule: relative
