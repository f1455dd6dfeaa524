# GT-CSAT with the paper's settings, and its faults mended.
model:
  class_path: GTCSAT
