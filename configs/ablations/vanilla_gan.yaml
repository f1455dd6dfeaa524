# GT-CSAT with the original GAN loss for WGAN-GP (Table 4).
model:
  class_path: GTCSAT
  init_args:
    objective: vanilla
