"""KernelBench's levels 1 and 2 through `torch.compile`, at one thread: our first answer, Inductor and eager PyTorch."""

import argparse
import copy
import json
import logging
import re
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from logging.handlers import BufferingHandler
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor

from benchmarks.kernelbench_problems import Problem
from mlir_rl.baselines.contender import ENVIRONMENT, TURN_SECONDS, least_in_turns
from mlir_rl.cli.output import print_table
from mlir_rl.evaluation.standing import standing
from mlir_rl.measure.cache import FOLDER_VARIABLE
from mlir_rl.measure.timing import least_ns
from mlir_rl.process import environment

OURS, INDUCTOR, EAGER = "mlir_rl", "inductor", "eager"
_ROUNDS, _TRIALS = 3, 3
_TOLERANCE = 1e-4
"""KernelBench's own, for float32."""
_MOST_ERROR_OVER_EAGERS = 3


def compare(path: Path, backends: list[str]) -> dict[str, Any]:
    torch.compiler.reset()
    torch.manual_seed(0)
    problem = Problem(path)
    model, trials = problem.model(), [problem.inputs() for _ in range(_TRIALS)]
    expected = [model(*inputs) for inputs in trials]
    calls, errors, seconds, rounded = dict[str, Any]({EAGER: model}), {}, {}, []
    logging.getLogger("mlir_rl").handlers = [log := BufferingHandler(100)]
    with warnings.catch_warnings(record=True) as caught:
        for backend in backends:
            options = {"freezing": True} if backend == INDUCTOR else {"budget": 0, "threads": 1}
            call, start = torch.compile(model, backend=backend, options=options), time.perf_counter()  # type: ignore[arg-type]
            try:
                for inputs, wanted in zip(trials, expected, strict=True):
                    if not _is_close(got := call(*inputs), wanted):
                        _check_against_float64(got, wanted, model, inputs)
                        rounded.append(backend)
            except Exception as error:
                errors[backend] = " ".join(str(error).split())[:300]
            else:
                calls[backend], seconds[backend] = call, time.perf_counter() - start
    fallbacks = [each.getMessage() for each in log.buffer]
    fallbacks += [str(each.message) for each in caught if "falls back" in str(each.message)]

    def turn() -> dict[str, float]:
        return {name: least_ns(partial(call, *trials[0]), TURN_SECONDS) for name, call in calls.items()}

    times = least_in_turns({"all": turn}, _ROUNDS, threads=1)["all"]
    facts = {"errors": errors, "fallbacks": fallbacks, "beyond_tolerance": rounded}
    return {"times_ns": times, "first_output_seconds": seconds, **facts}


def _is_close(got: Tensor, wanted: Tensor) -> bool:
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    return torch.allclose(got, wanted, _TOLERANCE, _TOLERANCE, equal_nan=True)


def _check_against_float64(got: Tensor, eager: Tensor, model: torch.nn.Module, inputs: list[Any]) -> None:
    """A few problems are so ill-conditioned that eager PyTorch itself is not within the tolerance of the truth."""
    widened = [each.double() if torch.is_tensor(each) and each.is_floating_point() else each for each in inputs]
    truth = copy.deepcopy(model).double()(*widened)
    error, eagers = ((each - truth).abs().max().item() for each in (got, eager))
    assert error <= _MOST_ERROR_OVER_EAGERS * eagers, f"its error is {error:.2g}, and eager PyTorch's {eagers:.2g}"


def _set_up() -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch._inductor.config.freezing = True  # Dynamo must know before it traces


def report(results: dict[str, dict[str, Any]], backends: list[str]) -> None:
    rows = []
    for level in (*sorted({name.partition("/")[0] for name in results}), ""):
        own = [each for name, each in results.items() if name.startswith(level)]
        for backend in backends:
            right = [each["times_ns"] for each in own if backend in each["times_ns"]]
            close = sum(backend in each["times_ns"] and backend not in each["beyond_tolerance"] for each in own)
            faster = sum(times[backend] < times[EAGER] for times in right)
            whole = (
                sum(backend in each["times_ns"] and not each["fallbacks"] for each in own) if backend == OURS else ""
            )
            peers = [(times[backend], [ns for name, ns in times.items() if name != backend]) for times in right]
            found = standing(peers)
            mean = f"{found.mean:.2f} ({found.worst:.2f})" if found else ""
            rows.append(
                (level or "both", backend, len(own), len(right), close, whole, f"{faster / len(own):.1%}", mean)
            )
    titles = (
        "level",
        "back end",
        "problems",
        "right",
        "within 1e-4",
        "no fallback",
        "fast_1",
        "fastest other's time over its own",
    )
    print_table(titles, [tuple(map(str, row)) for row in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", type=Path, help="of github.com/ScalingIntelligence/KernelBench, whose code this runs")
    parser.add_argument("--only", default="", metavar="REGEX", help="of names such as level1/19_ReLU")
    parser.add_argument("--backends", nargs="+", choices=(OURS, INDUCTOR), default=[OURS, INDUCTOR])
    parser.add_argument("--out", type=Path, default=Path("outputs/kernelbench.json"))
    options = parser.parse_args()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    paths = {f"{path.parent.name}/{path.stem}": path for path in options.clone.glob("KernelBench/level[12]/*.py")}
    names = sorted(
        filter(partial(re.search, options.only), paths), key=lambda name: [*map(int, re.findall(r"\d+", name))]
    )
    if not names:
        raise SystemExit(f"{options.clone}: it has no KernelBench/level1 or level2 with such a problem")
    results: dict[str, dict[str, Any]] = {}
    new_pool = partial(ProcessPoolExecutor, 1, get_context("spawn"), _set_up)
    with (
        tempfile.TemporaryDirectory() as cache,
        environment(ENVIRONMENT | dict.fromkeys((FOLDER_VARIABLE, "TORCHINDUCTOR_CACHE_DIR"), cache)),
    ):
        pool = new_pool()
        for name in names:
            try:
                results[name] = pool.submit(compare, paths[name], options.backends).result()
            except Exception as error:
                results[name] = {"times_ns": {}, "errors": {"process": repr(error)}, "fallbacks": []}
                pool = new_pool()
            print(name, results[name], file=sys.stderr, flush=True)
            options.out.write_text(json.dumps(results, indent=2))
        pool.shutdown()
    report(results, options.backends)


if __name__ == "__main__":
    main()
