from random import Random

import numpy as np
import pytest
import torch

import mlir_rl
from mlir_rl import MlirRLError, Schedule
from mlir_rl.agent import checkpoint
from mlir_rl.agent.agent import Agent, load_agent
from mlir_rl.agent.cost_model import CostNetwork, Timings
from mlir_rl.agent.imitation import imitation_loss, lesson_from
from mlir_rl.benchmarks import operators
from mlir_rl.cost.features import COLUMNS
from mlir_rl.cost.model import CostModel, shipped_model
from mlir_rl.env.actions import make_menu
from mlir_rl.machine import Target, host
from mlir_rl.schedule.cursor import Cursor
from mlir_rl.schedule.schedule import Plan
from tests.support import FORMATS, HAZARDS, POLICY, arguments_for, assert_close, hazard, menu, random_plan

MATMUL = operators.matmul(61, 100, 90).program


def fit(network, loss, steps):
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


@pytest.mark.parametrize(("policy", "threads"), [(checkpoint.SHIPPED, 1), (checkpoint.SHIPPED, 2), (POLICY, 1)])
def test_likeliest_schedules_are_right(policy, threads):
    agent = load_agent(policy)
    for name, expected in HAZARDS.items():
        program = hazard(name)
        schedule, arguments = agent.likeliest(Plan.of(program), threads).schedule, arguments_for(program)
        assert_close(mlir_rl.compile(program, schedule, threads)(*arguments), expected(*arguments), schedule)


def test_the_shipped_policy_is_small_and_vectorizes_an_unseen_matmul():
    assert checkpoint.locate(checkpoint.SHIPPED).stat().st_size < 5e6
    assert "vectorize" in str(load_agent(checkpoint.SHIPPED).likeliest(Plan.of(MATMUL), 1).schedule)


def test_the_released_policy_still_ships_for_v0():
    agent = load_agent(checkpoint.SHIPPED, menu(1, "MlirRL-v0"))
    schedule, (a, b) = agent.likeliest(Plan.of(MATMUL), 1).schedule, arguments_for(MATMUL)
    assert "vectorize" in str(schedule)
    assert_close(mlir_rl.compile(MATMUL, schedule)(a, b), a @ b)
    assert mlir_rl.optimize(MATMUL, 0, policy=checkpoint.locate(checkpoint.SHIPPED, agent.menu)).speedup > 1


def test_loading_and_sampling_leave_the_callers_torch_alone():
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    load_agent(POLICY).samples(Plan.of(MATMUL), 1, 4, seed=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads


def test_a_runs_checkpoint_guides_a_search():
    result = mlir_rl.optimize(MATMUL, 20, policy=FORMATS / "checkpoint-v1.pt", measurements=3)
    a, b = arguments_for(MATMUL)
    assert_close(result.kernel(a, b), a @ b)


def test_a_checkpoint_for_other_spaces_is_refused(tmp_path):
    checkpoint.save(tmp_path / "other.pt", Agent.untrained(make_menu(["tile"], [2, 4], 12, 6, 2, 1), 8).contents())
    with pytest.raises(MlirRLError, match=r"other\.pt: it is for other spaces"):
        mlir_rl.optimize(MATMUL, 0, policy=tmp_path / "other.pt")


@pytest.mark.parametrize("name", HAZARDS)
def test_retracing_on_v0_leads_to_the_same_schedule(name):
    program = hazard(name)
    for seed in range(8):
        plan, cursor = random_plan(program, seed, 2, "MlirRL-v0"), Cursor(Plan.of(program), menu(2, "MlirRL-v0"))
        list(cursor.retrace(plan))
        assert (cursor.done, cursor.plan.schedule) == (True, plan.schedule)


def test_imitation_teaches_the_fastest_schedule():
    torch.manual_seed(0)
    texts = ("operation_1: fuse(operation_0) tile(d1=32) vectorize(d1=16, d0=6)", "operation_1: vectorize(d2=8)")
    fast, slow = (Plan.of(MATMUL, Schedule.parse(text)).schedule for text in texts)
    agent, lesson = (
        Agent.untrained(menu(), 32),
        lesson_from(Plan.of(MATMUL), [(slow, 200), (fast, 100)], menu(), host()),
    )
    fit(agent.policy, lambda: imitation_loss(agent.policy, [lesson]), 100)
    assert agent.likeliest(Plan.of(MATMUL), 1).schedule == fast


def test_the_shipped_agent_has_the_shipped_cost_model_and_a_narrower_one_keeps_its_times():
    state, target = random_plan(MATMUL, 0).state, Target(host())
    assert load_agent(checkpoint.SHIPPED).cycles(state, 1) == shipped_model().cycles(state, target)
    first, *others = (each.numpy() for each in checkpoint.load(POLICY)["cost_model"].values())
    narrow = CostModel([np.pad(first, ((0, 0), (0, COLUMNS - first.shape[1]))), *others])
    assert load_agent(POLICY).cycles(state, 1) == pytest.approx(narrow.cycles(state, target), rel=1e-5)


def test_a_batch_of_unequal_programs_has_the_mean_of_their_losses():
    network, states = Agent.untrained(menu(), 8).cost_model, [random_plan(MATMUL, seed).state for seed in range(9)]
    timed = [(state, 1000 + 300 * number) for number, state in enumerate(states)]
    programs = [Timings.of(part, Target(host())) for part in (timed[:2], timed[2:])]
    assert network.loss(programs).item() == pytest.approx(np.mean([network.loss([p]).item() for p in programs]), 1e-3)


def test_the_cost_model_learns_times_that_the_rough_estimate_misses():
    torch.manual_seed(0)
    model, random = CostNetwork(), Random(0)
    states = [random_plan(MATMUL, seed).state for seed in range(12)]
    timed = [(state, model.model.cycles(state, Target(host())) * random.uniform(1, 3)) for state in states]

    def spread():
        ratios = [model.model.cycles(state, Target(host())) / time for state, time in timed]
        return max(ratios) / min(ratios)

    assert spread() > 1.8
    timings = Timings.of(timed, Target(host()))
    fit(model, lambda: model.loss([timings]), 300)
    assert spread() < 1.3
