# The shipped policy and cost model, or those of `init`, adapted to this machine.
defaults:
  - train
  - _self_

init: shipped
env:
  suite: mixed
episodes: 320
warmup: 36
agent:
  lr: 1.5e-4
  ent_coef: 0.02
  gae_lambda: 1
  vf_coef: 0.05
  temperature: 0.4
  epochs: 2
  self_imitation: 0.1
