# The residual detector with no defence.
model:
  class_path: Standard
