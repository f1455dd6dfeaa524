# Adversarial training with PGD-10 in a ball of 0.05.
model:
  class_path: ATPGD
