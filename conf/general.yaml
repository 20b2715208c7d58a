# A policy and a cost model for any program, learned from measured searches on the mixed suite.
defaults:
  - train
  - _self_

env:
  suite: mixed
agent:
  hidden: 128
teacher:
  programs: 700
  final_updates: 0
episodes: 0
resume: true
