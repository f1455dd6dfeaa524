# GT-CSAT without the constraint projection (Table 4).
model:
  class_path: GTCSAT
  init_args:
    projected: false
