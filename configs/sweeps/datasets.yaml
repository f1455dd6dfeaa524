# GT-CSAT's Table 6. It reads the two data sets from data/ in the working folder.
base: {trainer.max_epochs: 100}
grid:
  - data: [CICIDS2017]
    data.path: [data/cicids2017]
    model: [Standard, ATPGD, TRADES, GTCSAT]
  - data: [UNSWNB15]
    data.path: [data/unsw_nb15]
    model: [Standard, ATPGD, TRADES, GTCSAT]
seeds: [0, 1, 2, 3, 4]
