# GT-CSAT without the cost adaptation (Table 4).
model:
  class_path: GTCSAT
  init_args:
    cost_rule: fixed
