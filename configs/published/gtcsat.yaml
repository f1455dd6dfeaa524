# GT-CSAT as printed: Eq. 10 to 13 with their faults, on a split that leaks.
model:
  class_path: GTCSAT
  init_args:
    cost_rule: printed
data:
  class_path: SimulatedCloud
  init_args:
    published: true
