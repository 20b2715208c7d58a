# A policy and a cost model for any program, learned from searches on the mixed suite.
defaults:
  - train
  - _self_

env:
  suite: mixed
agent:
  hidden: 128
teacher:
  programs: 2000
  final_updates: 2
episodes: 0
resume: true
