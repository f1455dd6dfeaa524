# GT-CSAT's Table 4: the whole method, each part taken out, and the cost rule that steers.
base: {trainer.max_epochs: 100}
grid:
  config:
    - gtcsat
    - ablations/fixed_costs
    - ablations/unconditional
    - ablations/no_projection
    - ablations/no_evasion
    - ablations/vanilla_gan
    - gtcsat_relative
seeds: [0, 1, 2, 3, 4]
