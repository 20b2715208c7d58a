"""What a call changes becomes a result or a refusal, and importing changes nothing."""

import dataclasses
import pickle

import pytest
import torch
from torch import nn

import mlir_rl
from mlir_rl import MlirRLError
from mlir_rl.importers.pytorch.files import from_export_file
from mlir_rl.importers.pytorch.state import default_dtype
from mlir_rl.runtime import paging


@dataclasses.dataclass
class Cache:
    keys: torch.Tensor
    counts: torch.Tensor
    calls: int = 0

    def update(self, x):
        self.keys = torch.cat([self.keys, x])
        self.counts[1:] += 1
        self.calls += 1
        return self.keys


def attend(x, cache):
    return x @ cache.update(x).T


def test_the_tensors_in_an_input_object_become_inputs_and_results():
    keys, counts = torch.ones(3, 2), torch.zeros(2)
    cache = Cache(keys, counts)
    kernel = mlir_rl.compile(mlir_rl.from_torch(attend, (torch.ones(1, 2), cache)))
    assert (cache.keys is keys, cache.counts is counts, cache.calls, counts.tolist()) == (True, True, 0, [0, 0])
    x, other = torch.randn(1, 2), Cache(torch.randn(3, 2), torch.randn(2))
    torch.testing.assert_close(kernel(x, other.keys, other.counts), (attend(x, other), other.keys, other.counts))


def test_what_a_call_stores_in_an_empty_object_is_a_result():
    class Log:
        def __init__(self):
            self.entries = []

    log, x = Log(), torch.randn(3)
    program = mlir_rl.from_torch(lambda x, log: log.entries.append(x * 2) or x + 1, (x, log))
    assert log.entries == []
    torch.testing.assert_close(mlir_rl.compile(program)(x), (x + 1, x * 2))


class Overwrite(nn.Module):
    def forward(self, x, total):
        total[0] += x.sum()
        return x * torch.arange(3).div(3)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("is_functional", [False, True])
def test_a_file_keeps_an_overwritten_input_and_its_default_type(tmp_path, is_functional):
    x, total = torch.randn(3).double(), torch.ones(2).double()
    with default_dtype(torch.float64):
        exported = torch.export.export(Overwrite(), (x, total.clone()))
        torch.export.save(exported.run_decompositions() if is_functional else exported, tmp_path / "net.pt2")
        wanted = (Overwrite()(x, changed := total.clone()), changed)
    program = from_export_file(tmp_path / "net.pt2", "net", "net")
    torch.testing.assert_close(mlir_rl.compile(program)(x, total), wanted, rtol=1e-14, atol=0)
    torch.testing.assert_close(tuple(map(torch.from_numpy, program.load_example().results)), wanted)


def test_an_activation_in_place_adds_no_result():
    x = torch.tensor([-1.0, 2.0])
    with pytest.warns(UserWarning, match="an activation overwrites an input"):
        program = mlir_rl.from_torch(nn.Sequential(nn.ReLU(inplace=True), nn.Tanh()), x)
    assert x.tolist() == [-1, 2]
    torch.testing.assert_close(mlir_rl.compile(program)(x), x.relu().tanh())


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.state = torch.ones(4)

    def forward(self, x):
        self.state = self.state + x[0]
        return self.state


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("make", [Recurrent, lambda: nn.BatchNorm1d(4), nn.Dropout])
def test_a_module_with_changing_state_is_refused_and_left_alone(make, is_wrapped):
    module, x = make(), torch.randn(3, 4)
    random_state = torch.get_rng_state()
    with pytest.raises(MlirRLError, match=r"module.eval\(\) first"):
        mlir_rl.from_torch((lambda x: module(x)) if is_wrapped else module, x)
    assert module.training
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(module.state_dict(), make().state_dict())
    assert torch.equal(getattr(module, "state", torch.ones(4)), torch.ones(4))


def test_constants_follow_the_default_type():
    def function(x):
        return x * torch.linspace(0, 1, 4) + (x > 0) / 3

    with default_dtype(torch.float64):
        x = torch.randn(4)
        torch.testing.assert_close(mlir_rl.compile(mlir_rl.from_torch(function, x))(x), function(x), rtol=1e-14, atol=0)


def test_importing_works_in_a_back_end_of_torch_compile_and_keeps_its_cache():
    kernels = []

    def backend(graph, inputs):
        kernels.append(kernel := mlir_rl.compile(mlir_rl.from_torch(graph, inputs)))
        return lambda *tensors: (kernel(*tensors),)

    module, x = nn.Sequential(nn.Linear(8, 4), nn.ReLU()).eval(), torch.randn(2, 8)
    compiled = torch.compile(module, backend=backend)
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(compiled(x), module(x))
            mlir_rl.from_torch(module, x)
    assert len(kernels) == 1


def test_weights_that_are_kept_in_a_file_outlive_packing_training_and_pickling(monkeypatch):
    monkeypatch.setattr(paging, "LEAST_BYTES", 0)
    module, x = torch.nn.Linear(140, 264).requires_grad_(False), torch.randn(5, 140)
    program, expected = mlir_rl.from_torch(module, x), module(x)
    assert not any(each.flags.owndata for name, each in program.load_weights().items() if name[0] != "/")
    module.weight += 1
    module.bias += 1
    for each in (program, program, pickle.loads(pickle.dumps(program))):
        torch.testing.assert_close(mlir_rl.compile(each, "operation_1: pack(1) vectorize(d1=8)")(x), expected)
