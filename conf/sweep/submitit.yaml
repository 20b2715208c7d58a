# @package _global_
# submitit's local mode, to try a sweep before it goes to Slurm. All jobs start at once.
defaults:
  - override /hydra/launcher: submitit_local

resume: true # a requeued job gets the same arguments
hydra:
  mode: MULTIRUN
  launcher:
    timeout_min: 1440
