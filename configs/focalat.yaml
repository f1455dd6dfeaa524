# Adversarial training with the focal loss, gamma 2.
model:
  class_path: FocalAT
