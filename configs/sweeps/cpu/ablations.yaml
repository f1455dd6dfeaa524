# sweeps/ablations for a machine with no GPU: three seeds, and a tenth of the paper's epochs.
base: {trainer.max_epochs: 10}
grid:
  config:
    - gtcsat
    - ablations/fixed_costs
    - ablations/unconditional
    - ablations/no_projection
    - ablations/no_evasion
    - ablations/vanilla_gan
    - gtcsat_relative
seeds: [0, 1, 2]
