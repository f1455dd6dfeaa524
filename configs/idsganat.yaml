# Adversarial training against an IDSGAN that is trained first and then frozen.
model:
  class_path: IDSGANAT
