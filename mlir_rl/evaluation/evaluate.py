"""Timing a subject's schedules afresh, beside blind searches with as many measurements, and beside PyTorch."""

import importlib.metadata
import platform
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from tqdm import tqdm

from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.errors import MlirRLError
from mlir_rl.evaluation.means import pytorch_means, speedup_means
from mlir_rl.evaluation.own_agent import TIMEOUT_SECONDS
from mlir_rl.evaluation.peer import PyTorchPeer
from mlir_rl.evaluation.record import Evaluation, Outcome, Row
from mlir_rl.evaluation.scores import score
from mlir_rl.evaluation.subjects import Subject, benchmarks_for, find_subject, of_method
from mlir_rl.evaluation.trial import Proposal, Trial
from mlir_rl.files import AnyPath
from mlir_rl.ir.program import Program
from mlir_rl.machine import host
from mlir_rl.measure.cache import toolchain
from mlir_rl.measure.meter import MakeMeasurer, Meter
from mlir_rl.measure.pool import LocalPool
from mlir_rl.tuning.peak import measure_peak

BASELINES = ("random", "greedy")
_PACKAGES = ("mlir-rl", "numpy", "torch")


@dataclass(frozen=True)
class Protocol:
    threads: int | None = None
    measurements: int | None = None
    seed: int = 0
    baselines: bool = True
    pytorch: bool = True
    name: str | None = None


def evaluate(
    agent: AnyPath | Callable[..., object],
    measurements: int | None = None,
    *,
    suite: str | None = None,
    split: str = "eval",
    files: Sequence[AnyPath | Program] | None = None,
    only: str = "*",
    threads: int | None = None,
    seed: int = 0,
    name: str | None = None,
    timeout: float = TIMEOUT_SECONDS,
    baselines: bool = True,
    pytorch: bool = True,
) -> Evaluation:
    """As `mlir-rl evaluate`. `agent` may also be a function `play(env)`, which runs in another process."""
    for key, value in (("measurements", measurements), ("threads", threads)):
        if value is not None and not (isinstance(value, int) and value > 0):
            raise MlirRLError(f"{key} must be a whole number of at least 1, not {value!r}")
    subject = find_subject(agent, timeout=timeout)
    benchmarks = benchmarks_for(subject, {"suite": suite, "files": files}, split, only)
    return evaluate_subject(subject, benchmarks, Protocol(threads, measurements, seed, baselines, pytorch, name))


def evaluate_subject(
    subject: Subject, benchmarks: Sequence[Benchmark], protocol: Protocol, make_measurer: MakeMeasurer = LocalPool
) -> Evaluation:
    menu = subject.menu.on(protocol.threads or subject.menu.threads)
    measurements, seed = protocol.measurements or subject.measurements, protocol.seed or subject.seed
    with Meter(make_measurer=make_measurer) as meter, closing(PyTorchPeer(menu.threads)) as peer, closing(subject):
        trials = [Trial(benchmark, meter, menu, measurements, seed) for benchmark in benchmarks]
        for trial in trials:  # a bad file or schedule should show now, not an hour in
            meter.check_fits(trial.benchmark.program)
            if subject.names:
                subject.propose(trial)
        machine = trials[0].machine
        if protocol.pytorch and machine != host():
            warnings.warn(f"PyTorch is left out, since it would run here and not on {machine.key}", stacklevel=2)
            protocol = replace(protocol, pytorch=False)
        rows = [_row(subject, trial, protocol, peer) for trial in tqdm(trials, "Evaluating", leave=False)]
        programs = [benchmark.program for benchmark in benchmarks]
        # A roofline's roofs are the highest: the arithmetic of the narrowest type, and the nearest cache.
        peaks = [
            measure_peak(min(programs, key=key), menu.threads, meter)
            for key in (lambda each: each.signature.bytes, lambda each: "f64" in each.code)
        ]
    versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
    return Evaluation(
        format=1,
        subject=subject.name,
        agent=protocol.name or subject.agent,
        measurements=measurements,
        checkpoint_sha256=subject.checkpoint_sha256,
        machine=machine.key,
        versions=versions | {"python": platform.python_version(), "toolchain": toolchain()},
        threads=menu.threads,
        seed=seed,
        peak_gflops=max(peak.gflops for peak in peaks),
        peak_gibps=max(peak.gibps for peak in peaks),
        speedups=speedup_means(rows),
        pytorch_over_ours=pytorch_means(rows),
        benchmarks=rows,
    )


def _row(subject: Subject, trial: Trial, protocol: Protocol, peer: PyTorchPeer) -> Row:
    program = trial.benchmark.program
    proposal = subject.propose(trial)
    outcome = _timed(proposal, trial)
    baselines = {name: _timed(of_method(name).propose(trial), trial) for name in BASELINES * protocol.baselines}
    return Row(
        **outcome.model_dump(),
        name=trial.benchmark.name,
        family=program.family,
        program=program.code,
        flops=program.flops,
        bytes=program.signature.bytes,
        baselines=baselines,
        calls=peer.calls(proposal.plan) if protocol.pytorch and outcome.status == "ok" else None,
    )


def _timed(proposal: Proposal, trial: Trial) -> Outcome:
    search = {"measurements": proposal.measurements, "progress": list(proposal.progress)}
    if proposal.failure:
        status, detail = proposal.failure
        return Outcome(status=status, detail=detail, schedule="", time_ns=None, speedup=None, **search)  # type: ignore[arg-type]
    (outcome,) = score([proposal.plan], trial.meter, trial.menu.threads)
    return outcome.model_copy(update=search)
