# A trained policy and cost model, taught further on your own programs.
defaults:
  - train
  - _self_

init: ???
teacher:
  programs: 32
  measurements: 64
  lr: 2e-4
episodes: 0
