"""Inject miscompiles into random schedules, and count how many the check catches.

A fault may leave the results as they were, as one in the maximum of a softmax does. So one that passes the check
counts as missed only if other inputs, at several scales, show it to differ from the sound kernel.
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from benchmarks.lossy_programs import NAMES, lossy_program
from mlir_rl.benchmarks.sources import select
from mlir_rl.cli.output import print_table
from mlir_rl.compiler.executable import Executable
from mlir_rl.compiler.kernel import Kernel
from mlir_rl.env.actions import default_menu
from mlir_rl.errors import ScheduleError
from mlir_rl.ir.compute import Compute
from mlir_rl.ir.expr import Access, Apply, Constant, Expr
from mlir_rl.ir.index import Index
from mlir_rl.ir.program import Program
from mlir_rl.limits import Limits
from mlir_rl.machine import Target, host
from mlir_rl.measure.job import Job
from mlir_rl.measure.references import ReferenceStore
from mlir_rl.measure.trial import Trials
from mlir_rl.schedule.cursor import Cursor
from mlir_rl.schedule.nest import Nest
from mlir_rl.schedule.schedule import Plan
from mlir_rl.schedule.state import State
from mlir_rl.store import Store

_PAIRS = [("addf", "subf"), ("addi", "subi"), ("mulf", "divf"), ("maximumf", "minimumf"), ("maxsi", "maxui")]
_PAIRS += [("minsi", "minui"), ("extsi", "extui"), ("shrsi", "shrui"), ("muli", "addi")]
_MISTAKEN = {f"arith.{a}": f"arith.{b}" for pair in _PAIRS for a, b in (pair, pair[::-1])} | {
    f"math.{a}": f"math.{b}"
    for a, b in (("exp", "exp2"), ("erf", "tanh"), ("tanh", "erf"), ("rsqrt", "sqrt"), ("roundeven", "floor"))
}
_WITNESS_SCALES, _WITNESS_TOLERANCE = (0.01, 0.1, 1, 100, 10_000), 1e-3

Fault = Callable[[Compute, Random], Compute | None]


def _replacing(compute: Compute, random: Random, change: Callable[[Expr], Expr | None]) -> Compute | None:
    """With one of the nodes that `change` has an answer for replaced by that answer."""
    count = sum(change(node) is not None for node in compute.nodes)
    chosen = iter([number == pick for pick in random.sample(range(count), min(1, count)) for number in range(count)])
    return compute.rewritten(lambda node: new if (new := change(node)) and next(chosen) else node) if count else None


def wrong_op(compute: Compute, random: Random) -> Compute | None:
    def change(node: Expr) -> Expr | None:
        if isinstance(node, Apply) and node.name in _MISTAKEN:
            return Apply(_MISTAKEN[node.name], node.operands, node.type)
        return None

    return _replacing(compute, random, change)


def wrong_constant(compute: Compute, random: Random) -> Compute | None:
    """Off by a hundredth."""

    def change(node: Expr) -> Expr | None:
        if not isinstance(node, Constant) or node.type not in ("f32", "f64") or node.attribute.startswith("0x"):
            return None
        return Constant(f"{float(node.attribute.split()[0]) * 0.99 or 0.01:e} : {node.type}", node.type)

    return _replacing(compute, random, change)


def lost_precision(compute: Compute, random: Random) -> Compute | None:
    def change(node: Expr) -> Expr | None:
        is_wide = isinstance(node, Access) and node.type in ("f32", "f64")
        return Apply("arith.extf", (Apply("arith.truncf", (node,), "bf16"),), node.type) if is_wide else None

    return _replacing(compute, random, change)


def wrong_index(compute: Compute, random: Random) -> Compute | None:
    """One load runs backwards along a loop, or stands still."""
    backwards = random.random() < 0.5

    def change(node: Expr) -> Expr | None:
        if not isinstance(node, Access) or not node.loops:
            return None
        loop = random.choice(sorted(node.loops))
        return node.substitute({loop: Index(((loop, -1),), compute.extents[loop] - 1) if backwards else Index()})

    return _replacing(compute, random, change)


def lost_iteration(compute: Compute, random: Random) -> Compute | None:
    if not (long := [loop for loop, extent in enumerate(compute.extents) if extent > 2]):
        return None
    loops, short = list(compute.loops), random.choice(long)
    loops[short] = loops[short]._replace(extent=loops[short].extent - 1)
    return replace(compute, loops=tuple(loops))


def skipped_op(compute: Compute, _: Random) -> Compute | None:
    zeros = (Constant(f"{'0' if each.type[0] == 'i' else '0.0'} : {each.type}", each.type) for each in compute.outputs)
    return replace(compute, results=tuple(zeros)) if compute.reads else None


FAULTS: tuple[Fault, ...] = (wrong_op, wrong_constant, lost_precision, wrong_index, lost_iteration, skipped_op)


class Injection(NamedTuple):
    program: str
    fault: str
    tag: str
    outcome: str
    """`caught`, `missed` or `harmless`."""


class _FaultyTrials(Trials):
    faulty: Plan

    def _compile(self, plan: Plan, target: Target, store: Store | None = None) -> Executable:
        return super()._compile(self.faulty, target)


def inject(programs: Sequence[Program], count: int, seed: int = 0) -> Iterator[Injection]:
    """That many faults into each program, each in one op and under a random schedule."""
    random = Random(seed)
    with tempfile.TemporaryDirectory() as folder:
        trials = _FaultyTrials(ReferenceStore(Path(folder)), Limits.in_force())
        for program in programs:
            job = Job(program.code, program.name, program.hash, host(), "v1", cutoff_ns=0)
            trials.faulty = _scheduled(start := State.start(program), random)
            if (sound := trials.measure(job)).status != "ok":
                raise AssertionError(f"a false alarm on {trials.faulty.schedule}: {sound.detail}")
            places = [(fault, nest) for fault in FAULTS for nest in start.nests.values()]
            faulty = ((f, nest.tag, f(nest.compute, random)) for f, nest in random.sample(places, len(places)))
            for fault, tag, compute in [each for each in faulty if each[2]][:count]:
                assert compute is not None
                trials.faulty = _scheduled(start.rewired([Nest.of(tag, compute)]), random)
                status = trials.measure(job).status
                assert status in ("ok", "wrong_result"), (program.name, fault.__name__, status)
                outcome = "caught" if status != "ok" else "missed" if _differs(trials.faulty) else "harmless"
                yield Injection(program.name, fault.__name__, tag, outcome)


def _scheduled(state: State, random: Random) -> Plan:
    return Cursor(Plan(state), default_menu()).finish_randomly(random)


def _differs(faulty: Plan) -> bool:
    program, random = faulty.state.program, np.random.default_rng(0)
    try:  # under the same schedule, so that the order of a sum is no difference
        sound = Plan.of(program, faulty.schedule)
    except ScheduleError:
        sound = Plan.of(program)
    kernels = Kernel(faulty, 1), Kernel(sound, 1)
    for scale in _WITNESS_SCALES:
        arguments = [(scale * random.standard_normal(b.shape)).astype(b.dtype) for b in program.signature.arguments]
        for got, right in zip(*(_listed(kernel(*arguments)) for kernel in kernels), strict=True):
            typical = np.median(np.abs(right[np.abs(right) < 1e8])) if (np.abs(right) < 1e8).any() else 0
            if not np.allclose(got, right, _WITNESS_TOLERANCE, _WITNESS_TOLERANCE * typical, equal_nan=True):
                return True
    return False


def _listed(results: object) -> list[np.typing.NDArray[np.float64]]:
    return [np.asarray(each, np.float64) for each in (results if isinstance(results, tuple) else [results])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=4, help="for each program; a lossy one gets twice that")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    groups = {suite: [each.program for each in select(suite, "validation")] for suite in ("operators", "blocks")}
    for kind in ("masked", "saturated", "quantized"):
        groups[kind] = [lossy_program(name) for name in NAMES if name.startswith(kind)]
    rows, outcomes = [], ("caught", "missed", "harmless")
    for name, programs in groups.items():
        count = options.faults * (1 if name in ("operators", "blocks") else 2)
        found = list(tqdm(inject(programs, count, options.seed), name, len(programs) * count))
        print(*(each for each in found if each.outcome != "caught"), sep="\n")
        counts = Counter(each.outcome for each in found)
        rows.append((name, len(programs), *(counts[outcome] for outcome in outcomes)))
    print_table(("programs", "count", *outcomes), rows)


if __name__ == "__main__":
    main()
