# @package _global_
# Optuna looks for the settings with the highest speedup on the validation split.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    direction: maximize
    n_trials: 20
    n_jobs: 1
    sampler:
      seed: 0
    params:
      agent.lr: tag(log, interval(3e-4, 1e-2))
      agent.ent_coef: tag(log, interval(1e-3, 1e-1))
