# A search for `wandb sweep` and `wandb agent`. It is steered by validation rows, never by test rows.
# Each run goes to runs/SWEEP_ID/RUN_ID. Add --data and --data.path to the command for data of your own.
program: redoubt
project: redoubt
method: bayes
metric: {name: val/score, goal: maximize}
run_cap: 30
command: [redoubt, fit, --model=GTCSAT, --trainer.max_epochs=30, --wandb=redoubt, "${args}"]
parameters:
  model.cost_rule: {values: [paper, relative]}
  model.cost_step: {distribution: log_uniform_values, min: 0.01, max: 0.5}
  model.adversarial_weight: {distribution: uniform, min: 0.1, max: 0.9}
  model.penalty_weight: {values: [5.0, 10.0, 20.0]}
