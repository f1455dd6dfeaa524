# GT-CSAT without conditioned generation (Table 4).
model:
  class_path: GTCSAT
  init_args:
    conditional: false
