# sweeps/main for a machine with no GPU: three seeds, and a tenth of the paper's epochs.
base: {trainer.max_epochs: 10}
grid:
  model: [Standard, ATPGD, TRADES, IDSGANAT, FocalAT, GTCSAT, TrafficCSAT]
seeds: [0, 1, 2]
