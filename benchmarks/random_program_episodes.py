"""Random masked episodes on random programs. Each must be `ok`, replay from its text, and equal NumPy."""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from typing import NamedTuple, cast

import gymnasium as gym
import numpy as np
from tqdm import tqdm

import mlir_rl
from benchmarks.random_programs import RandomProgram, random_program
from mlir_rl.env.environment import MlirRLEnv
from mlir_rl.registry import DEFAULT_ID

_PROGRAMS_PER_ENVIRONMENT = 50


class Episode(NamedTuple):
    seed: int
    threads: int
    schedule: str
    outcome: str
    """`ok`, another status of the environment, `does_not_replay` or `differs_from_numpy`."""
    detail: str


def play(seeds: Sequence[int], episodes: int, threads: int, id_: str = DEFAULT_ID) -> Iterator[Episode]:
    """That many episodes on the program of each seed."""
    programs = {seed: random_program(seed) for seed in seeds}
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"random_{seed}.mlir") for seed in seeds]
        for file, program in zip(files, programs.values(), strict=True):
            file.write_text(program.text)
        with gym.make(f"mlir_rl:{id_}", files=files, threads=threads, cache=False) as env:
            for file, (seed, program) in zip(files, programs.items(), strict=True):
                random = Random(seed)
                for _ in range(episodes):
                    env.reset(options={"benchmark": file.stem})
                    ended = False
                    while not ended:
                        legal = np.flatnonzero(cast(MlirRLEnv, env.unwrapped).action_masks())
                        _, _, ended, _, info = env.step(random.choice(legal.tolist()))
                    verdict = (info["status"], info["detail"])
                    if info["status"] == "ok":
                        verdict = compare(program, info["schedule"], threads)
                    yield Episode(seed, threads, info["schedule"], *verdict)


def compare(program: RandomProgram, schedule: str, threads: int) -> tuple[str, str]:
    """The outcome of compiling a recorded schedule from its text, and its cause."""
    try:
        kernel = mlir_rl.compile(mlir_rl.Program.from_text(program.text), schedule, threads)
    except mlir_rl.MlirRLError as error:
        return "does_not_replay", str(error)
    if str(kernel.schedule) != schedule:
        return "does_not_replay", f"it reads back as {kernel.schedule}"
    arguments = [argument.copy() for argument in program.arguments]
    # The second call starts from what the first left in the workspace.
    for _ in range(2):
        results = kernel(*arguments)
        found = [*(results if isinstance(results, tuple) else [results]), *arguments]
        for number, (got, want) in enumerate(zip(found, program.results + program.arguments, strict=True)):
            if got.dtype != want.dtype or not np.array_equal(got, want):
                return "differs_from_numpy", f"in buffer {number} of its results and arguments"
    return "ok", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=750)
    parser.add_argument("--episodes", type=int, default=2, help="for each program and number of threads")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seed", type=int, default=0, help="that of the first program")
    parser.add_argument("--env", default=DEFAULT_ID, help="whose masks the episodes follow")
    options = parser.parse_args()
    seeds = range(options.seed, options.seed + options.programs)
    batches = [seeds[at : at + _PROGRAMS_PER_ENVIRONMENT] for at in range(0, len(seeds), _PROGRAMS_PER_ENVIRONMENT)]
    episodes = (
        each for batch in batches for n in options.threads for each in play(batch, options.episodes, n, options.env)
    )
    outcomes: Counter[str] = Counter()
    for episode in tqdm(episodes, total=len(seeds) * options.episodes * len(options.threads)):
        outcomes[episode.outcome] += 1
        if episode.outcome != "ok":
            tqdm.write(str(episode))
    print(dict(outcomes))
    sys.exit(outcomes.keys() != {"ok"})


if __name__ == "__main__":
    main()
