"""Compiling, checking and timing one job. This runs native code, so it belongs in a worker."""

import math
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from mlir_rl.compiler.executable import Executable
from mlir_rl.errors import CompileError, KernelError
from mlir_rl.ir.program import Program
from mlir_rl.ir.screening import Generated
from mlir_rl.limits import Limits
from mlir_rl.machine import Target, usable_cores
from mlir_rl.measure import checking
from mlir_rl.measure.eviction import evict
from mlir_rl.measure.inputs import Reference, UncheckableError, draw_inputs, find_reference
from mlir_rl.measure.job import Job, Measurement, Status, memory_refusal
from mlir_rl.measure.leases import SPIN_MILLISECONDS, leased, spread_threads
from mlir_rl.measure.references import ReferenceStore
from mlir_rl.measure.timing import CAREFUL, PARALLEL, QUICK, ROOT, Run, Stopwatch, fastest, in_turns, is_loser, race
from mlir_rl.runtime.buffers import Array, aligned_empty
from mlir_rl.schedule.schedule import Plan, Schedule
from mlir_rl.store import Store

_STOPWATCH = Stopwatch()
"""One for the process, since it must have seen the core at full speed."""
_KEPT_BYTES = 192 << 20
_KEPT_PROGRAMS = 64
_SLOWEST_OVER_ROOT = 30
_REFERENCE_OVER_ROOT = 10
"""Of their time limits. A body that is no sum of products runs op by op, and may be tried on several inputs."""
_ROOT_SECONDS_PER_OPERATION = 50e-9
_PACKING_SECONDS_PER_BYTE = 5e-8


class _FailedError(Exception):
    def __init__(self, status: Status, detail: str) -> None:
        self.measurement = Measurement(status, detail=detail)


@dataclass(frozen=True)
class _Bench:
    """A program, its inputs and the right answer to them."""

    program: Program
    inputs: list[Array]
    reference: Reference
    checksums: list[int]
    larger_inputs: list[Array]

    def passed(self, time_ns: int, **facts: Any) -> Measurement:
        caveat = self.reference.caveat
        return Measurement("ok", time_ns, caveat and f"{self.program.origin}: {caveat}", **facts)


class _Runner:
    def __init__(
        self,
        program: Program,
        executable: Executable,
        inputs: Sequence[Array],
        seconds: float,
        results: Sequence[Array] = (),
    ) -> None:
        """`results` are another runner's buffers to share."""
        buffers = program.signature.results
        self.results = list(results) or [aligned_empty(buffer.shape, buffer.dtype) for buffer in buffers]
        self._workspace = aligned_empty([executable.workspace_bytes])
        for array in (*self.results, self._workspace):
            checking.poison(array)
        self._seeds = [
            (out, inputs[b.seed]) for out, b in zip(self.results, buffers, strict=True) if b.seed is not None
        ]
        self._call = executable.bind([*inputs, *self.results], self._workspace)
        self._seconds, self._kept_bytes, self._cold = seconds, executable.kept_bytes, list[Array]()
        if program.cold_weights:
            self._cold = [*inputs[len(program.signature.arguments) :], executable.kept]

    def pack(self) -> None:
        """The first run, whose time says nothing of the others'."""
        self(_PACKING_SECONDS_PER_BYTE * self._kept_bytes)

    def ns(self) -> int:
        return self().ns

    def __call__(self, extra_seconds: float = 0) -> Run:
        evict(self._cold)
        for result, seed in self._seeds:
            result[...] = seed
        with _alarm(self._seconds + extra_seconds):
            return _STOPWATCH.time(self._call)


class Trials:
    def __init__(self, store: ReferenceStore, limits: Limits) -> None:
        self._store, self._limits = store, limits
        self._cores = usable_cores()
        self._benches: dict[str, _Bench] = {}

    def measure(self, job: Job) -> Measurement:
        try:
            if job.prepare_only:
                with leased(self._cores, 1):
                    self._bench(job)
                return Measurement("ok")
            return self._root(job) if job.schedule is None else self._schedule(job)
        except _FailedError as failure:
            self._benches.pop(job.program_hash, None)  # wrong code may have written its inputs
            return failure.measurement
        except (UncheckableError, KernelError) as error:
            return Measurement("wrong_result", detail=str(error))
        except CompileError as error:
            return Measurement("compile_error", detail=str(error))
        except MemoryError:
            return Measurement("out_of_memory", detail=f"{job.origin}: it ran out of memory")

    def _root(self, job: Job) -> Measurement:
        with leased(self._cores, 1):
            bench = self._bench(job)
            executable = self._compile(Plan.of(bench.program), Target(job.machine))
            run, first = self._checked(job, bench, executable, self._root_seconds(bench.program))
            effort = CAREFUL if job.careful else ROOT
            return bench.passed(fastest(run, first, effort, self._limits.patience_seconds))

    def _schedule(self, job: Job) -> Measurement:
        # Compiling holds a core too, or it would disturb another worker's timing.
        with leased(self._cores, 1):
            bench = self._bench(job)
            plans = [(Plan.of(bench.program, Schedule.parse(str(each.schedule))), each) for each in job.entrants]
            executables = [self._compile(plan, Target(job.machine, each.threads), job.store) for plan, each in plans]
            self._check_memory(bench.program, sum(each.workspace_bytes + each.kept_bytes for each in executables))
            root = self._compile(Plan.of(bench.program), Target(job.machine)) if job.paired_seconds else None
            if not any(each.code.parallel for each in executables):
                return self._check_and_time(job, bench, executables, root)
        threads = max(each.threads for each in job.entrants)
        with leased(self._cores, threads) as cores:
            measurement = self._check_and_time(job, bench, executables, root)
            time.sleep(1.5e-3 * SPIN_MILLISECONDS)  # or idle threads would spin through the next worker's timing
            return replace(measurement, too_few_cores=cores < threads)

    def _check_and_time(
        self, job: Job, bench: _Bench, executables: Sequence[Executable], root: Executable | None
    ) -> Measurement:
        (executable, *rivals), patience_seconds = executables, self._limits.patience_seconds
        if root and job.paired_seconds:
            run_root, first = self._checked(job, bench, root, self._root_seconds(bench.program))
            own = self._checked(job, bench, executable, self._schedule_seconds(job, first.ns), run_root.results)
            root_ns, time_ns, spread = in_turns([(run_root, first), own], job.paired_seconds, patience_seconds)
            return bench.passed(time_ns, root_ns=root_ns, spread=spread)
        seconds = self._schedule_seconds(job, job.root_ns or 0)
        if not job.with_root:
            seconds = min(self._root_seconds(bench.program), job.give_up_seconds or math.inf)
        run, first = self._checked(job, bench, executable, seconds)
        if rivals:
            sides = [(run, first), *(self._checked(job, bench, each, seconds, run.results) for each in rivals)]
            times = race([each.ns for each, _ in sides], [each.ns for _, each in sides], job.race_seconds)
            return bench.passed(times[0], race_ns=tuple(times))
        effort = CAREFUL if job.careful else PARALLEL if executable.code.parallel else QUICK
        time_ns = fastest(run, first, effort, patience_seconds, job.cutoff_ns)
        return bench.passed(time_ns, cut_off=is_loser(time_ns, job.cutoff_ns))

    def _checked(
        self, job: Job, bench: _Bench, executable: Executable, seconds: float, results: Sequence[Array] = ()
    ) -> tuple[_Runner, Run]:
        """A runner whose results are right, and the run that showed it."""
        slack = executable.slack
        if right := bench.reference.larger_results:
            (run := _Runner(bench.program, executable, bench.larger_inputs, seconds, results)).pack()
            if difference := checking.mismatch(run.results, checking.loosened(right, slack)):
                raise _FailedError("wrong_result", f"{job.origin}: on large inputs, {difference}")
            results = run.results
        run = _Runner(bench.program, executable, bench.inputs, seconds, results)
        if executable.kept_bytes:
            run.pack()
            for result in run.results:
                checking.poison(result)
        first = run()
        if executable.code.parallel:
            spread_threads()  # that run may have started them
        if difference := checking.mismatch(run.results, checking.loosened(bench.reference.results, slack)):
            raise _FailedError("wrong_result", f"{job.origin}: {difference}")
        if checking.checksums(bench.inputs) != bench.checksums:
            raise _FailedError("wrong_result", f"{job.origin}: the kernel changed one of its inputs")
        return run, first

    def _root_seconds(self, program: Program) -> float:
        operations = sum(max(op.flops, op.iterations) for op in program.operations.values())
        return self._limits.run_seconds + _ROOT_SECONDS_PER_OPERATION * operations

    def _schedule_seconds(self, job: Job, root_ns: int) -> float:
        seconds = self._limits.run_seconds + _SLOWEST_OVER_ROOT * root_ns / 1e9
        return min(seconds, job.give_up_seconds or seconds)

    def _compile(self, plan: Plan, target: Target, store: Store | None = None) -> Executable:
        program = plan.state.program
        self._check_memory(program, 0)
        with _alarm(self._limits.compile_seconds + len(program.operations)):
            executable = Executable(plan, target, store)
        self._check_memory(program, executable.workspace_bytes + executable.kept_bytes)
        return executable

    def _check_memory(self, program: Program, workspace_bytes: int) -> None:
        if refusal := memory_refusal(self._limits, program, workspace_bytes):
            raise _FailedError("out_of_memory", refusal)

    def _bench(self, job: Job) -> _Bench:
        if bench := self._benches.pop(job.program_hash, None):
            self._benches[job.program_hash] = bench
            return bench
        program = Program.from_text(Generated(job.code), name=job.origin)
        self._check_memory(program, 0)
        self._make_room(program)
        if not (reference := self._store.load(program)):
            with _alarm(self._limits.compile_seconds + _REFERENCE_OVER_ROOT * self._root_seconds(program)):
                reference = find_reference(program)
            self._store.save(program, reference)
        inputs = draw_inputs(program, reference.draw)
        larger = draw_inputs(program, reference.draw.larger) if reference.larger_results else []
        bench = self._benches[job.program_hash] = _Bench(program, inputs, reference, checking.checksums(inputs), larger)
        return bench

    def _make_room(self, program: Program) -> None:
        kept = program.signature.bytes
        for count, (key, bench) in enumerate(reversed(list(self._benches.items()))):
            kept += bench.program.signature.bytes
            if kept > _KEPT_BYTES or count >= _KEPT_PROGRAMS:
                del self._benches[key]


@contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    """Nothing can interrupt native code, so SIGALRM ends the process, which the pool reports as a timeout."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
