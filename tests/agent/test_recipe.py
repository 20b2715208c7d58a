from itertools import count

import pytest
import torch

from mlir_rl import MlirRLError
from mlir_rl.agent import checkpoint
from mlir_rl.agent.agent import Agent, load_agent
from mlir_rl.benchmarks import operators
from mlir_rl.env.actions import default_menu
from mlir_rl.env.simulator import MACHINES
from recipe import __main__ as recipe
from recipe import measuring, simulating, tasks
from recipe.simulating import played, validation_speedup
from recipe.stretch import Stretch, on_every_core
from recipe.tasks import Task

FLOOR = 13.9
"""Three percent under what the shipped policy earns with the shipped cost model."""
FEW = [operators.matmul(48, 64, 96), operators.matmul(61, 100, 90), operators.relu(8, 3, 50)]


@pytest.fixture
def few_programs(monkeypatch):
    for module in (tasks, simulating, measuring):
        monkeypatch.setattr(module, "programs", lambda split="train": FEW)
    monkeypatch.setattr(tasks, "benchmarks", lambda: {each.name: each for each in FEW})
    monkeypatch.setattr(tasks, "archives", list)
    monkeypatch.setattr(recipe, "_HIDDEN", 16)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_the_shipped_policy_keeps_its_simulated_speedup_on_the_validation_split():
    assert validation_speedup(load_agent(checkpoint.SHIPPED)) > FLOOR


@pytest.mark.parametrize("steps", [*recipe.VARIANTS.values(), recipe.LATER_ROUND])
def test_stretches_fill_the_time_and_each_kind_of_work_anneals_once(steps):
    plan = list(recipe.stretches(steps, 9000, count()))
    assert sum(stretch.seconds for _, stretch in plan) == pytest.approx(9000)
    assert len({stretch.seed for _, stretch in plan}) == len(plan)
    for work in {work for work, _ in plan}:
        starts, ends = zip(*((each.start, each.end) for other, each in plan if other is work), strict=True)
        assert (*starts, 1) == pytest.approx((0, *ends))


def test_one_batch_plays_each_task_on_its_own_target(few_programs):
    agent = load_agent(checkpoint.SHIPPED)
    targets = [(MACHINES["haswell"], 1), (MACHINES["zen5"], 4)]
    batch = [Task(name=FEW[1].name, machine=machine, threads=threads) for machine, threads in targets]
    alone = [each.space(agent, 0).likeliest[0].schedule for each in batch]
    assert [plan.schedule for plan in played(agent, batch, None).plans] == alone
    assert alone[0] != alone[1]


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_forked_processes_update_the_callers_policy_and_give_back_every_task(few_programs):
    agent = Agent.untrained(default_menu(), 16)
    before = agent.fingerprint
    given = [Task(name=each.name, machine=MACHINES["zen3"], threads=1) for each in FEW * 8]
    learned = on_every_core(simulating.simulate, agent, given, Stretch(0.01, 0, 1, 0))
    assert agent.fingerprint != before
    assert sorted(each.name for each in learned) == sorted(each.name for each in given)
    assert any(each.best for each in learned)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_an_interrupted_run_goes_on_from_its_last_stretch(few_programs, monkeypatch, tmp_path, capsys):
    steps = [(recipe.search, 0.4), (recipe.imitate, 0.4), (recipe.simulate, 0.1), (recipe.reinforce, 0.1)]
    monkeypatch.setitem(recipe.VARIANTS, "whole", steps)
    path = tmp_path / checkpoint.FILE_NAME

    def interrupt(agent):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(recipe, "validation_speedup", interrupt)
        recipe.run(path, "whole", [0.005])
    with pytest.raises(MlirRLError, match="it was started with"):
        recipe.run(path, "imitation", [0.005])
    agent = recipe.run(path, "whole", [0.005])
    assert [line[:6] for line in capsys.readouterr().out.splitlines()] == ["2 of 4", "3 of 4", "4 of 4"]
    assert load_agent(tmp_path).fingerprint == agent.fingerprint
    assert validation_speedup(agent) > 2

    monkeypatch.setattr(recipe, "LATER_ROUND", [(recipe.search, 0.5), (recipe.simulate, 0.5)])
    further = recipe.run(path, "whole", [0.005, 0.003])
    assert [line[:6] for line in capsys.readouterr().out.splitlines()] == ["5 of 6", "6 of 6"]
    assert further.fingerprint != agent.fingerprint
    with pytest.raises(MlirRLError, match="it was started with"):
        recipe.run(path, "whole", [0.005, 0.004])
