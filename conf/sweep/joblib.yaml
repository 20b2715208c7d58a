# @package _global_
# Jobs side by side on this machine. They share its cores through leases, and its cache.
defaults:
  - override /hydra/launcher: joblib

resume: true
hydra:
  mode: MULTIRUN
  launcher:
    n_jobs: 2 # each holds about 2 GB
