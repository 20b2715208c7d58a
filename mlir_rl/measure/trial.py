"""Compiling, checking and timing one job. This runs native code, so it belongs in a worker."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from mlir_rl.compiler.buffers import Array, aligned_empty
from mlir_rl.compiler.executable import Executable
from mlir_rl.errors import CompileError
from mlir_rl.ir.program import Program
from mlir_rl.limits import Limits
from mlir_rl.machine import usable_cores
from mlir_rl.measure import checking
from mlir_rl.measure.job import Job, Measurement, Status, memory_refusal
from mlir_rl.measure.leases import leased
from mlir_rl.measure.references import Reference, ReferenceStore
from mlir_rl.measure.timing import CAREFUL, QUICK, ROOT, Run, Stopwatch, fastest, in_turns, is_loser
from mlir_rl.schedule.schedule import Plan, Schedule

_STOPWATCH = Stopwatch()
"""One for the process, since it must have seen the core at full speed."""
_KEPT_BYTES = 192 << 20
_KEPT_PROGRAMS = 64
_SLOWEST_OVER_ROOT = 30
_ROOT_SECONDS_PER_OPERATION = 50e-9


class _FailedError(Exception):
    def __init__(self, status: Status, detail: str) -> None:
        self.measurement = Measurement(status, detail=detail)


@dataclass(frozen=True)
class _Bench:
    """A program, its inputs and the right answer to them."""

    program: Program
    inputs: list[Array]
    reference: Reference
    typical_sizes: list[float]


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
        self._binding = executable.bind([*inputs, *self.results, self._workspace])
        self._seconds = seconds

    def __call__(self) -> Run:
        for result, seed in self._seeds:
            result[...] = seed
        with _alarm(self._seconds):
            return _STOPWATCH.time(self._binding.run)


class Trials:
    def __init__(self, store: ReferenceStore, limits: Limits) -> None:
        self._store, self._limits = store, limits
        self._cores = usable_cores()
        self._benches: dict[str, _Bench] = {}

    def measure(self, job: Job) -> Measurement:
        try:
            return self._root(job) if job.schedule is None else self._schedule(job, Schedule.parse(job.schedule))
        except _FailedError as failure:
            self._benches.pop(job.program_hash, None)  # wrong code may have written its inputs
            return failure.measurement
        except CompileError as error:
            return Measurement("compile_error", detail=str(error))
        except MemoryError:
            return Measurement("out_of_memory", detail=f"{job.origin}: it ran out of memory")

    def _root(self, job: Job) -> Measurement:
        with leased(self._cores, 1):
            bench = self._bench(job)
            executable = self._compile(Plan.of(bench.program), 1)
            run, first = self._checked(job, bench, executable, self._root_seconds(bench.program))
            effort = CAREFUL if job.careful else ROOT
            return Measurement("ok", fastest(run, first, effort, self._limits.patience_seconds))

    def _schedule(self, job: Job, schedule: Schedule) -> Measurement:
        # Compiling holds a core too, or it would disturb another worker's timing.
        with leased(self._cores, 1):
            bench = self._bench(job)
            executable = self._compile(Plan.of(bench.program, schedule), job.threads)
            root = self._compile(Plan.of(bench.program), 1) if job.paired_seconds else None
            if not executable.parallel:
                return self._check_and_time(job, bench, executable, root)
        with leased(self._cores, job.threads) as cores:
            return replace(self._check_and_time(job, bench, executable, root), too_few_cores=cores < job.threads)

    def _check_and_time(self, job: Job, bench: _Bench, executable: Executable, root: Executable | None) -> Measurement:
        patience_seconds = self._limits.patience_seconds
        if root and job.paired_seconds:
            run_root, first = self._checked(job, bench, root, self._root_seconds(bench.program))
            own = self._checked(job, bench, executable, self._schedule_seconds(job, first.ns), run_root.results)
            root_ns, time_ns, spread = in_turns([(run_root, first), own], job.paired_seconds, patience_seconds)
            return Measurement("ok", time_ns, root_ns=root_ns, spread=spread)
        run, first = self._checked(job, bench, executable, self._schedule_seconds(job, job.root_ns or 0))
        time_ns = fastest(run, first, CAREFUL if job.careful else QUICK, patience_seconds, job.cutoff_ns)
        return Measurement("ok", time_ns, cut_off=is_loser(time_ns, job.cutoff_ns))

    def _checked(
        self, job: Job, bench: _Bench, executable: Executable, seconds: float, results: Sequence[Array] = ()
    ) -> tuple[_Runner, Run]:
        """A runner whose results are right, and the run that showed it."""
        run = _Runner(bench.program, executable, bench.inputs, seconds, results)
        if executable.keeps_weights:
            run()
            for result in run.results:
                checking.poison(result)
        first = run()
        tolerance = checking.tolerance(bench.program)
        for number, (got, want) in enumerate(zip(run.results, bench.reference.outputs, strict=True)):
            if difference := checking.mismatch(got, want, tolerance, bench.typical_sizes[number]):
                raise _FailedError("wrong_result", f"{job.origin}: in result {number}, {difference}")
        return run, first

    def _root_seconds(self, program: Program) -> float:
        operations = sum(max(op.flops, op.iterations) for op in program.operations.values())
        return self._limits.run_seconds + _ROOT_SECONDS_PER_OPERATION * operations

    def _schedule_seconds(self, job: Job, root_ns: int) -> float:
        seconds = self._limits.run_seconds + _SLOWEST_OVER_ROOT * root_ns / 1e9
        return min(seconds, job.give_up_seconds or seconds)

    def _compile(self, plan: Plan, threads: int) -> Executable:
        program = plan.state.program
        self._check_memory(program, 0)
        with _alarm(self._limits.compile_seconds + len(program.operations)):
            executable = Executable(plan.state, threads)
        self._check_memory(program, executable.workspace_bytes)
        return executable

    def _check_memory(self, program: Program, workspace_bytes: int) -> None:
        if refusal := memory_refusal(self._limits, program, workspace_bytes):
            raise _FailedError("out_of_memory", refusal)

    def _bench(self, job: Job) -> _Bench:
        if bench := self._benches.pop(job.program_hash, None):
            self._benches[job.program_hash] = bench
            return bench
        program = Program.from_text(job.code, name=job.origin)
        self._check_memory(program, 0)
        self._make_room(program)
        if reference := self._store.load(job.program_hash):
            return self._keep(job, program, checking.draw_inputs(program, reference.recipe), reference)
        return self._new_bench(job, program)

    def _new_bench(self, job: Job, program: Program) -> _Bench:
        """Run the root for its output."""
        self._make_room(program)
        executable = self._compile(Plan.of(program), 1)
        seconds = self._root_seconds(program)
        scores = {}
        for recipe in checking.recipes(program):
            inputs = checking.draw_inputs(program, recipe)
            run = _Runner(program, executable, inputs, seconds)
            first = run()
            scores[recipe] = checking.usefulness(run.results)
            if scores[recipe] == checking.MOST_USEFUL:
                break
        best = max(scores, key=scores.__getitem__)
        if not scores[best]:
            cause = "the root gives NaN, or no finite value, on every input tried, so nothing can be checked"
            raise _FailedError("wrong_result", f"{job.origin}: {cause}")
        if best != recipe:
            inputs = checking.draw_inputs(program, best)
            run = _Runner(program, executable, inputs, seconds)
            first = run()
        reference = Reference(best, run.results, first.ns)
        self._store.save(job.program_hash, reference)
        return self._keep(job, program, inputs, reference)

    def _keep(self, job: Job, program: Program, inputs: list[Array], reference: Reference) -> _Bench:
        sizes = [checking.typical_size(output) for output in reference.outputs]
        bench = self._benches[job.program_hash] = _Bench(program, inputs, reference, sizes)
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
