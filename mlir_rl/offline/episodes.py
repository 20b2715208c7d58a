"""Playing measured schedules again, to get the observations and actions of their episodes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from random import Random
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlir_rl.env import rewards
from mlir_rl.env.environment import SIMULATED, MlirRLEnv
from mlir_rl.errors import ProgramError, ScheduleError
from mlir_rl.ir.program import Program
from mlir_rl.measure.job import Measurement
from mlir_rl.measure.session import ROOT
from mlir_rl.offline.sources import Series
from mlir_rl.registry import DEFAULT_ID, presets

NO_ROOT, NO_ACTIONS, UNREADABLE = (
    "their root was never timed",
    "no actions lead to them",
    "their program cannot be read",
)
_NAME_DIGITS = 16


class Episode(NamedTuple):
    program: Program
    observations: dict[str, NDArray[np.float32]]
    masks: NDArray[np.int8]
    """Like the observations, these have a row for the reset and one for each step."""
    actions: list[int]
    reward: float
    facts: dict[str, Any]


def episodes_of(series: Sequence[Series], threads: int, most: int | None, left_out: Counter[str]) -> Iterator[Episode]:
    """With `most`, a random sample. `left_out` counts the schedules that make no episode, by the reason."""
    waiting = []
    for number, each in enumerate(series):
        if each.times_ns.get(ROOT):
            waiting += [(number, text) for text in each.times_ns if text != ROOT]
        else:
            left_out[NO_ROOT] += len(each.times_ns)
    Random(0).shuffle(waiting)
    # Each round asks for as many as are missing. Sorted, it reads each program once.
    while waiting and most != 0:
        chosen, waiting = sorted(waiting[:most]), waiting[most:] if most else []
        for number, members in groupby(chosen, itemgetter(0)):
            for episode in _replayed(series[number], [text for _, text in members], threads, left_out):
                most = most and most - 1
                yield episode


def _replayed(series: Series, texts: Sequence[str], threads: int, left_out: Counter[str]) -> Iterator[Episode]:
    try:
        program = Program.from_text(series.code)
    except ProgramError:
        left_out[UNREADABLE] += len(texts)
        return
    program = replace(program, name=f"{program.family}_{program.hash[:_NAME_DIGITS]}")
    env = MlirRLEnv(
        **presets()[DEFAULT_ID], files=[program], threads=threads, measure=SIMULATED, machine=series.machine
    )
    for text in texts:
        observation, info = env.reset()
        try:
            actions = env.actions_for(text) or None
        except ScheduleError:
            actions = None
        if actions is None:
            left_out[NO_ACTIONS] += 1
            continue
        steps = [(observation, info)]
        for action in actions:
            observation, *_, info = env.step(action)
            steps.append((observation, info))
        time_ns, root_ns = series.times_ns[text], series.times_ns[ROOT]
        facts = {
            "benchmark": program.name,
            "schedule": info["schedule"],
            "split": series.split,
            "time_ns": time_ns or 0,
        }
        facts |= {"root_time_ns": root_ns, "machine": series.machine.key}
        yield Episode(
            program,
            {key: np.stack([each[key] for each, _ in steps]) for key in observation},
            np.stack([each["action_mask"] for _, each in steps]),
            actions,
            rewards.episode_return(Measurement("ok", time_ns), root_ns),
            facts,
        )
