"""Train a scheduling policy. Takes Hydra's arguments, such as `seed=1` or `-m seed=0,1`."""

try:
    from mlir_rl.cli.main import train
except KeyboardInterrupt:
    raise SystemExit(130) from None

if __name__ == "__main__":
    train()
