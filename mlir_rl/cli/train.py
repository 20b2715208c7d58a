"""The Hydra entry point behind `python train.py` and `mlir-rl train`."""

import math
import os
import shlex
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mlir_rl.agent import checkpoint
from mlir_rl.agent.trainer import Trainer
from mlir_rl.benchmarks.sources import select
from mlir_rl.cli.config import TrainConfig, register_configs
from mlir_rl.cli.output import FailedRunError, exit_on_bad_input, print_details, print_table
from mlir_rl.env.actions import PINNED
from mlir_rl.env.environment import MlirRLEnv
from mlir_rl.env.versions import VERSIONS
from mlir_rl.errors import MlirRLError
from mlir_rl.evaluation import summary as summaries
from mlir_rl.evaluation.plots import learning_curves, save_png
from mlir_rl.files import packaged
from mlir_rl.locks import locked
from mlir_rl.process import seldom_collecting, sigterm_interrupts
from mlir_rl.registry import DEFAULT_ID, presets
from mlir_rl.units import between, times

_LOCK_FILE_NAME = ".trainer.lock"
_WARMUP = 14
_WARMUP_SECONDS, _USUAL_EPISODES = 260, 2400
"""For the default warm-up, so that a slow or busy machine still ends the run within ten minutes."""


def main() -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then lets errors through, instead of exiting 1 with its own words
    with exit_on_bad_input():
        register_configs()
        try:
            hydra.main(str(packaged("conf")), "train", version_base="1.3")(task)()
        except (HydraException, OmegaConfBaseException) as error:
            causes = [str(each).strip() for each in (error, error.__cause__) if each]
            raise MlirRLError("\n".join(causes)) from None


def task(raw: DictConfig) -> float:
    """Train, evaluate, and give the geometric mean speedup on the validation split, for sweepers to maximise."""
    config = cast(TrainConfig, OmegaConf.to_object(raw))
    folder = Path(HydraConfig.get().runtime.output_dir)
    if not (config.episodes >= 0 and config.episodes.is_integer()):
        raise MlirRLError(f"episodes must be a whole number of at least 0, not {config.episodes:g}")
    if not 0 <= (config.warmup or 0) < 1e9:
        raise MlirRLError(f"warmup must be at least 0 and below 1e9, not {config.warmup:g}")
    with sigterm_interrupts(), seldom_collecting(), config.limits.applied(), _alone_in(folder):
        summary = _run(config, folder)
    _print_summary(summary)
    print(f"The checkpoint, logs, learning curve and {summaries.FILE_NAME} are in {folder}")
    if summary["geomean_speedup"] is None:
        raise FailedRunError(f"{folder}: every program failed its evaluation; `mlir-rl run FILE` gives the cause")
    return summary["validation_geomean_speedup"] or 0.0


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder / _LOCK_FILE_NAME, wait=False))
        except BlockingIOError:
            raise MlirRLError(
                f"{folder}: another trainer is running here; stop it, or choose another hydra.run.dir"
            ) from None
        except OSError as error:  # some clusters' file systems have no locks, which should not stop a run
            warnings.warn(f"{folder}: cannot keep other trainers out of it: {error.strerror}", stacklevel=1)
        yield


def _run(config: TrainConfig, folder: Path) -> dict[str, Any]:
    paths = {key: getattr(config, key) for key in ("benchmarks_folder_path", "json_file", "eval_json_file")}
    measure = {"measure": config.measure.kind, "address": config.measure.address, "machine": config.measure.machine}
    arguments = _env_arguments(config, folder)
    arguments |= paths | measure | {"threads": config.threads, "workers": config.workers}
    with closing(MlirRLEnv(**arguments)) as env:
        held_out = [select(config.env.suite, split, config.env.files, **paths) for split in ("eval", "validation")]
        for benchmark in (*env.benchmarks, *held_out[0]):
            if isinstance(benchmark.source, Path):
                env.meter.check_fits(benchmark.program)  # a bad file should show now, not an hour in
        trainer = Trainer(env, config.agent, config.seed, folder, config.teacher, config.init, held_out[1])
        if finished := _resume(trainer, config):
            return finished
        try:
            trainer.train(int(config.episodes), *_warmup(config, env))
            save_png(learning_curves({f"seed {config.seed}": [trainer.curve]}), folder / "learning_curve.png")
            summary = summaries.summarize(trainer.agent, env.meter, held_out[0], held_out[1], config.seed)
        except KeyboardInterrupt:
            print(f"Stopped. To go on from {trainer.checkpoint_path}, add: {_resuming(folder)}", file=sys.stderr)
            raise
    summary |= {"episodes": trainer.episodes, "schedules_tried": trainer.tried}
    summary |= {"training_statuses": dict(trainer.statuses), "warmup_episodes": trainer.warmup_episodes}
    summaries.write_summary(folder, summary)
    return summary


def _env_arguments(config: TrainConfig, folder: Path) -> dict[str, Any]:
    """A run that goes on from a checkpoint takes the spaces of that one's version, unless the user named an id."""
    arguments, own = asdict(config.env), folder / checkpoint.FILE_NAME
    source = own if config.resume and own.exists() else config.init
    if source in (None, checkpoint.SHIPPED) or any(
        each.startswith("env=") for each in HydraConfig.get().overrides.task
    ):
        return arguments
    version = VERSIONS.get(checkpoint.load(checkpoint.locate(source))["spaces"].get("feature_version"))
    default, wanted = presets()[DEFAULT_ID], presets()[version.id if version else DEFAULT_ID]
    return arguments | {key: wanted[key] for key in PINNED if arguments[key] == default[key]}


def _warmup(config: TrainConfig, env: MlirRLEnv) -> tuple[int, float]:
    """Its limits, in episodes and in seconds. By default, only random weights on a v1 id get one."""
    if config.warmup is not None:
        return int(config.episodes * config.warmup), math.inf
    from_scratch = not (config.init or config.teacher.programs or env.simulator)
    count = _WARMUP * config.episodes if from_scratch and env.menu.feature_version > 1 else 0
    return int(count), _WARMUP_SECONDS * max(1, config.episodes / _USUAL_EPISODES)


def _resuming(folder: Path) -> str:
    if HydraConfig.get().mode == RunMode.MULTIRUN:
        return f"resume=true hydra.sweep.dir={shlex.quote(HydraConfig.get().sweep.dir)}"
    return f"resume=true hydra.run.dir={shlex.quote(str(folder))}"


def _resume(trainer: Trainer, config: TrainConfig) -> dict[str, Any] | None:
    """Load the folder's checkpoint, if there is one. Gives the summary of a run that has finished."""
    path = trainer.checkpoint_path
    if not path.exists():
        if config.resume:
            print(f"There is no checkpoint in {trainer.folder} to resume from: starting afresh", file=sys.stderr)
        return None
    if not config.resume:
        raise MlirRLError(f"{path}: a run is here already; add resume=true to go on, or choose another hydra.run.dir")
    trainer.resume()
    print(f"Resuming from {path}, after {trainer.episodes} episodes")
    finished = trainer.episodes >= config.episodes and trainer.teacher.done
    if not finished or not (trainer.folder / summaries.FILE_NAME).exists():
        return None
    summary = summaries.read_summary(trainer.folder)
    stands = summary.get("schedules_tried", summary["episodes"]) == trainer.tried and summary["geomean_speedup"]
    return summary if stands else None


def _print_summary(summary: dict[str, Any]) -> None:
    timings = summary.get("timings", {})
    spreads = {name: timing["speedup_spread"] for name, timing in timings.items()}
    rows = [
        (each["name"], each["family"], each["status"], times(each["speedup"]), between(spreads.get(each["name"])))
        for each in summary["benchmarks"]
    ]
    print_table(("benchmark", "family", "status", "speedup", "spread"), rows)
    print_details(timing["detail"] for timing in timings.values())
    print()
    means = {**summary["families"], "all": summary}
    families = [
        (name, times(each["geomean_speedup"]), times(each["random_geomean_speedup"])) for name, each in means.items()
    ]
    print_table(("geometric mean", "policy", "random"), families)
    print(f"\nFailures: {summary['failures']}")
