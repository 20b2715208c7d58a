# docs/training.md explains every key.
defaults:
  - train_schema
  - env: MlirRL-v1
  - measure: local
  - _self_
  - sweep: null

seed: 0
episodes: 2400
threads: 1
resume: false
