# GT-CSAT's Figure 5: eta_c, alpha and lambda_gp, one at a time.
base: {model: GTCSAT, trainer.max_epochs: 100}
grid:
  - model.cost_step: [0.01, 0.02, 0.05, 0.1, 0.2, 0.5]
  - model.adversarial_weight: [0.1, 0.3, 0.5, 0.7, 0.9]
  - model.penalty_weight: [1.0, 5.0, 20.0, 50.0]  # alpha = 0.5 above is this curve's point at 10 too
seeds: [0, 1, 2, 3, 4]
