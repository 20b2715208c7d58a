import json
import math
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import psutil
import pytest
import torch
from torch._subclasses import FakeTensorMode

import mlir_rl
from mlir_rl import MlirRLError
from mlir_rl.agent import checkpoint
from mlir_rl.agent.agent import Agent, shipped_agent
from mlir_rl.benchmarks import operators
from mlir_rl.limits import Limits
from mlir_rl.machine import core_count, host
from mlir_rl.measure import spare
from mlir_rl.measure.cache import Cache, Key
from mlir_rl.measure.job import Measurement
from mlir_rl.measure.meter import Meter
from mlir_rl.measure.pool import LocalPool
from mlir_rl.measure.promises import done, then
from mlir_rl.schedule.schedule import Plan, Schedule
from mlir_rl.search.driver import Search
from mlir_rl.search.space import Space
from mlir_rl.tuning.optimize import guide_for
from mlir_rl.tuning.single import first_guess
from tests.support import arguments_for, assert_close, command, menu, refusal, workers

PROGRAM = operators.matmul(61, 100, 90).program
A, B = arguments_for(PROGRAM)


@pytest.mark.parametrize(("method", "threads"), [("guided", 2), ("evolutionary", 2), ("greedy", 1), ("random", 1)])
def test_the_kernel_is_right_and_no_slower_than_the_root(method, threads):
    result = mlir_rl.optimize(PROGRAM, 10, threads, method=method, measurements=5)
    assert_close(result.kernel(A, B), A @ B)
    assert result.speedup == result.root_time_ns / result.time_ns >= 1
    assert 0 < result.measurements <= 5
    assert len(workers()) <= min(core_count(), 4)
    spare.SPARES.release()
    assert not workers()


def test_no_budget_still_gives_a_checked_schedule():
    result = mlir_rl.optimize(PROGRAM, budget=0)
    assert (result.measurements, bool(result.schedule.steps)) == (1, True)
    assert_close(result.kernel(A, B), A @ B)


def test_the_kernel_is_the_code_that_the_worker_checked(monkeypatch):
    monkeypatch.delattr("mlir_rl.compiler.executable._compiled")
    assert_close(mlir_rl.optimize(PROGRAM, budget=0).kernel(A, B), A @ B)


def test_first_answers_share_a_worker_unless_it_died_or_the_limits_changed(monkeypatch, tmp_path):
    def worker_after_an_answer():
        assert_close(mlir_rl.optimize(PROGRAM, budget=0).kernel(A, B), A @ B)
        (worker,) = workers()
        return worker

    first = worker_after_an_answer()
    monkeypatch.setenv("MLIR_RL_CACHE_DIR", str(tmp_path / "other"))
    assert worker_after_an_answer() == first
    assert list((tmp_path / "other" / "references").iterdir())
    first.kill()
    assert (second := worker_after_an_answer()) != first
    with Limits(memory_gib=20).applied():
        assert worker_after_an_answer() != second


def test_a_search_leaves_its_workers_for_calls_with_another_budget(monkeypatch):
    monkeypatch.delenv("MLIR_RL_LIMIT_PATIENCE_SECONDS")  # its default depends on the budget
    monkeypatch.setattr(spare, "_MOST_KEPT", core_count())
    mlir_rl.optimize(PROGRAM, 20, measurements=4)
    assert len(left := set(workers())) >= min(core_count(), 2)
    mlir_rl.optimize(PROGRAM, 0)
    assert set(workers()) == left
    mlir_rl.optimize(PROGRAM, 20, measurements=8, seed=1)
    assert set(workers()) >= left


def test_only_so_many_workers_are_left(monkeypatch):
    monkeypatch.setattr(spare, "_MOST_KEPT", 1)
    mlir_rl.optimize(PROGRAM, 20, measurements=4)
    assert len(workers()) == 1


def test_a_first_answers_worker_ends_when_no_call_follows(monkeypatch):
    monkeypatch.setattr(spare, "IDLE_SECONDS", 0.1)
    mlir_rl.optimize(PROGRAM, budget=0)
    assert not psutil.wait_procs(workers(), timeout=30)[1]


def test_it_starts_from_the_best_schedule_in_the_cache():
    known = Plan.of(PROGRAM, Schedule.parse("operation_1: fuse(operation_0) tile(d2=25) vectorize(d1=30, d0=3)"))
    with Meter() as meter:
        meter.submit(known).result()
    assert mlir_rl.optimize(PROGRAM, 10, measurements=1).schedule == known.schedule


def test_the_root_wins_when_every_schedule_fails(monkeypatch):
    record = Search.record
    monkeypatch.setattr(Search, "record", lambda self, plan, _: record(self, plan, Measurement("wrong_result")))
    result = mlir_rl.optimize(PROGRAM, 10, method="random", measurements=2)
    assert (str(result.schedule), result.speedup) == ("v1", 1)


def test_ctrl_c_gives_the_best_so_far(monkeypatch):
    record = Search.record

    def interrupt_the_third(self, *arguments):
        record(self, *arguments)
        if self.count == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(Search, "record", interrupt_the_third)
    result = mlir_rl.optimize(PROGRAM, 600, method="greedy")
    assert (result.interrupted, result.measurements) == (True, 3)
    assert_close(result.kernel(A, B), A @ B)
    assert not workers()


@pytest.mark.parametrize(
    "wrong",
    [
        {"budget": -1},
        {"budget": math.nan},
        {"threads": 0},
        {"method": "magic"},
        {"measurements": 0},
        {"policy": "shipped", "method": "random"},
    ],
)
def test_a_bad_argument_is_named(wrong):
    with pytest.raises(MlirRLError, match=next(iter(wrong))):
        mlir_rl.optimize(PROGRAM, **wrong)


def test_the_command_reports_rates_and_exports(capsys, matmul_file, tmp_path):
    arguments = ("optimize", matmul_file, "--budget", "4e0", "--measurements", "2", "--out", tmp_path / "out")
    report = json.loads(command(capsys, *arguments, "--json"))
    assert report["gflops"] == 2 * 24 * 20 * 48 / report["time_ns"]
    assert min(report["peak_gflops"], report["peak_gibps"]) > 0
    assert (tmp_path / "out" / "schedule.txt").read_text().strip() == report["schedule"]
    assert "of this machine's measured peak" in command(capsys, *arguments)


def test_a_folder_that_cannot_be_written_is_refused_before_the_search(capsys, matmul_file):
    assert "cannot make this folder" in refusal(capsys, "optimize", matmul_file, "--out", matmul_file / "out")


def test_no_budget_keeps_what_was_tuned_even_under_another_toolchain(cache_dir):
    tuned = Schedule.parse("operation_1: fuse(operation_0) tile(d2=50) vectorize(d1=16, d0=4)")
    with closing(Cache(cache_dir)) as cache:
        cache.put(Key(PROGRAM.hash, host().key, "mlir 1", 1, str(tuned)), PROGRAM.code, Measurement("ok", 1))
    for _ in range(2):
        result = mlir_rl.optimize(PROGRAM, 0, method="evolutionary")
        assert (result.schedule, result.time_ns > 1) == (tuned, True)
        assert result.speedup_spread[0] <= result.speedup <= result.speedup_spread[1]


def test_a_first_answer_schedules_an_op_that_the_policy_cannot_see():
    dims = "abcdefghijklmn"
    program = mlir_rl.from_einsum(f"{dims},{dims}->{dims}", dict.fromkeys(dims, 2))
    space = Space(program, replace(menu(), max_loops=16), 0, host(), guide_for("guided", None))
    assert first_guess(space).schedule.steps


@pytest.mark.parametrize(
    "mode",
    [FakeTensorMode, torch.inference_mode, partial(torch.autocast, "cpu"), partial(torch.device, "meta"), "f64", "f16"],
)
def test_the_policy_ignores_the_callers_torch_modes(mode):
    def proposals():
        shipped_agent.cache_clear()
        guide = guide_for("guided", None)
        plans = guide.samples(Plan.of(PROGRAM), 1, 2, 0)
        return [(plan.schedule, guide.cycles(plan.state, 1)) for plan in plans]

    plain = proposals()
    with ExitStack() as stack:
        if isinstance(mode, str):
            stack.callback(torch.set_default_dtype, torch.float32)
            torch.set_default_dtype({"f64": torch.float64, "f16": torch.float16}[mode])
        else:
            stack.enter_context(mode())
        assert proposals() == plain


def test_only_the_shipped_policy_is_loaded_once(tmp_path):
    shipped = guide_for("guided", None)
    assert guide_for("guided", "shipped").policy is shipped.policy
    for agent in (shipped, Agent.untrained(shipped.menu, 8)):
        checkpoint.save(tmp_path / "mine.pt", agent.contents())
        assert guide_for("guided", tmp_path / "mine.pt").fingerprint == agent.fingerprint


def test_a_note_on_the_check_is_one_warning(monkeypatch):
    submit = LocalPool.submit
    monkeypatch.setattr(LocalPool, "submit", lambda *a: then(submit(*a), lambda m: done(replace(m, detail="weak"))))
    with pytest.warns(UserWarning, match="weak") as caught:
        assert mlir_rl.optimize(PROGRAM, 10, method="random", measurements=2).detail == "weak"
    assert len(caught) == 1
