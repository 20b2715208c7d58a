from concurrent.futures import Future

import pytest

from mlir_rl.agent.agent import load_agent
from mlir_rl.agent.calibration import Calibration
from mlir_rl.benchmarks import operators
from mlir_rl.cost.model import shipped_model
from mlir_rl.ir.program import Program
from mlir_rl.ir.screening import Generated
from mlir_rl.machine import Target, host
from mlir_rl.measure.job import Measurement
from mlir_rl.measure.meter import Meter
from mlir_rl.schedule.schedule import Plan, Schedule
from tests.support import FakeMeasurer

PLAIN, UNROLLED = (f"operation_1: fuse(operation_0) {each} vectorize(d1=16, d0=4)" for each in ("", "unroll(d2=4)"))


def plans_of(rows):
    program = operators.matmul(rows, 96, 128).program
    return [Plan.of(program, Schedule.parse(text)) for text in (PLAIN, UNROLLED)]


class HatesUnrolling(FakeMeasurer):
    def measure(self, job):
        plan = Plan.of(Program.from_text(Generated(job.code)), Schedule.parse(job.schedule or "v1"))
        cycles = shipped_model().cycles(plan.state, Target(host()))
        return Measurement("ok", round(cycles * (2 if "unroll" in str(plan.schedule) else 1)))


class NeverAnswers(FakeMeasurer):
    def submit(self, job):
        return Future()


def test_the_model_learns_what_this_machine_does_otherwise():
    agent, (plain, unrolled) = load_agent("shipped"), plans_of(52)
    before = agent.cycles(unrolled.state, 1) / agent.cycles(plain.state, 1)
    with Meter(make_measurer=HatesUnrolling) as meter:
        calibration = Calibration(agent, meter, 0)
        for step in range(60):
            calibration.measure(plans_of(32 + 8 * (step % 6)))
            calibration.learn()
    assert agent.cycles(unrolled.state, 1) / agent.cycles(plain.state, 1) == pytest.approx(2 * before, rel=0.25)


def test_busy_workers_are_neither_waited_for_nor_given_more():
    with Meter(make_measurer=NeverAnswers) as meter:
        calibration = Calibration(load_agent("shipped"), meter, 0)
        counts = [calibration.measure(plans_of(rows)) for rows in range(16, 64, 8)]
        assert calibration.learn() == {}
    assert [count > 0 for count in counts] == [True] * 3 + [False] * 3
