# GT-CSAT's Figure 4: clean against robust accuracy, over GT-CSAT's alpha and AT-PGD's training budget.
base: {trainer.max_epochs: 100}
grid:
  - model: [Standard, TRADES, IDSGANAT, FocalAT]
  - model: [ATPGD]
    model.budget: [0.01, 0.025, 0.05, 0.1, 0.2]
  - model: [GTCSAT]
    model.adversarial_weight: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]
seeds: [0, 1, 2, 3, 4]
