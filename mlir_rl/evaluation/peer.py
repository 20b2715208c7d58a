"""Eager PyTorch beside our kernel, for the programs that are one call of it."""

import math
import warnings
from dataclasses import replace

import numpy as np

from mlir_rl.baselines.contender import TURN_SECONDS, Case, Contender, ContenderError, least_in_turns
from mlir_rl.baselines.problem import recognize
from mlir_rl.baselines.pytorch import expected
from mlir_rl.evaluation.record import Calls
from mlir_rl.schedule.schedule import Plan

_ROUNDS = 5


class PyTorchPeer:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._contenders: dict[str, Contender] = {}

    def calls(self, plan: Plan) -> Calls | None:
        program, random = plan.state.program, np.random.default_rng(0)
        problem, arguments = recognize(program), program.signature.arguments
        if not problem or program.signature.weights or not all(each.is_float for each in arguments):
            return None
        if tuple(each.shape for each in arguments[: len(problem.inputs)]) != problem.inputs:
            return None
        operands = [random.standard_normal(each.shape).astype(each.dtype) for each in arguments[: len(problem.inputs)]]
        # PyTorch starts its result afresh, so one that we add to starts as the neutral value.
        neutral = -math.inf if problem.kind == "max_pool" else 0
        inputs = [*operands, *(np.full(each.shape, neutral, each.dtype) for each in arguments[len(operands) :])]
        answer = expected(problem, operands)
        case = Case(program.code, problem, inputs, answer, self._threads, str(plan.schedule), compiled=False)
        self._contenders = self._contenders or {
            name: Contender(f"mlir_rl.baselines.{name}", self._threads) for name in ("ours", "pytorch")
        }
        ours, pytorch = self._contenders.values()
        try:
            ours.prepare(case)
            pytorch.prepare(replace(case, inputs=operands))
            turns = {"ours": lambda: ours.time(TURN_SECONDS), "pytorch": lambda: pytorch.time(TURN_SECONDS)}
            rounds = [least_in_turns(turns, 1, self._threads) for _ in range(_ROUNDS)]
        except ContenderError as error:
            warnings.warn(f"{program.origin}: it has no time beside PyTorch's: {error}", stacklevel=2)
            self.close()
            return None
        our_ns, their_ns = ([min(times[name].values()) for times in rounds] for name in turns)
        ratios = [theirs / own for own, theirs in zip(our_ns, their_ns, strict=True)]
        return Calls(our_time_ns=min(our_ns), pytorch_time_ns=min(their_ns), spread=(min(ratios), max(ratios)))

    def close(self) -> None:
        while self._contenders:
            self._contenders.popitem()[1].close()
