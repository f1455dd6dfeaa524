# TRADES with a weight of 6.
model:
  class_path: TRADES
