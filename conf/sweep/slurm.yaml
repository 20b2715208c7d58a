# @package _global_
# One Slurm job for each run. Add hydra.launcher.partition=NAME, and whatever else your cluster asks for.
defaults:
  - override /hydra/launcher: submitit_slurm

resume: true # a requeued job gets the same arguments
hydra:
  mode: MULTIRUN
  launcher:
    cpus_per_task: 8
    mem_gb: 24
    timeout_min: 1440
    max_num_timeout: 30
  job:
    env_set:
      # Jobs that shared one cache would wait for each other's writes. `mlir-rl cache merge` brings these together.
      MLIR_RL_CACHE_DIR: ${hydra.sweep.dir}/${hydra.job.num}/cache
