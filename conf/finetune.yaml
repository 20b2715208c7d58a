# The shipped policy and cost model, or those of `init`, taught further on your own programs.
defaults:
  - train
  - _self_

init: shipped
teacher:
  programs: 32
  measurements: 64
  lr: 2e-4
episodes: 0
