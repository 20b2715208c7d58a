"""Train a scheduling policy. Takes Hydra's arguments, such as `seed=1` or `-m seed=0,1`."""

from mlir_rl.cli.train import main

if __name__ == "__main__":
    main()
