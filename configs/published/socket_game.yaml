# For `redoubt game`: the paper's grid search, which gives its Table 1.
simulation:
  threshold_steps: 50
  attack_steps: 10
