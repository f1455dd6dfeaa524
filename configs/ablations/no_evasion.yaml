# GT-CSAT without the evasion-guided update (Table 4).
model:
  class_path: GTCSAT
  init_args:
    evasion_weight: 0.0
