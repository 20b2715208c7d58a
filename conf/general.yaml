# The shipped policy and cost model, learned from searches on the mixed suite. docs/training.md has the later stretches.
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
