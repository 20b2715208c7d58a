import json
import sys

import pytest
import torch
from torch import nn

import mlir_rl
from benchmarks.torch_networks import Residual, conv_norm
from mlir_rl import MlirRLError, Program
from tests.support import assert_close, command, random_plan, refusal


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_matches(program, module, *inputs, schedule=None):
    assert_close(mlir_rl.compile(program, schedule)(*inputs).numpy(), module(*inputs).detach().numpy(), schedule)


def test_a_convolutional_network_with_batch_norm_folded():
    branch = nn.Sequential(conv_norm(8, 8, 3, groups=8), nn.ReLU6(), conv_norm(8, 8, 1))
    layers = (conv_norm(3, 8, 3, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1), Residual(branch), nn.AdaptiveAvgPool2d(1))
    module = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 10)).eval()
    program = mlir_rl.from_torch(module, (torch.randn(2, 3, 20, 20),))
    assert len(program.signature.weights) == 2 * 4
    assert all(operation.compute for operation in program.operations.values())
    assert "rsqrt" not in program.code
    for schedule in (None, *(random_plan(program, seed).schedule for seed in range(3))):
        assert_matches(program, module, torch.randn(2, 3, 20, 20), schedule=schedule)


class Causal(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(32, 4, 48, activation="gelu", batch_first=True)

    def forward(self, x):
        return self.layer(x, nn.Transformer.generate_square_subsequent_mask(x.shape[1]), is_causal=True)


def test_an_encoder_layer_under_a_causal_mask_is_tuned_block_by_block():
    module, x = Causal().eval(), torch.randn(2, 9, 32)
    program = mlir_rl.from_torch(module, x)
    assert_matches(program, module, x)
    result = mlir_rl.optimize(program, 60, measurements=4)
    assert_close(result.kernel(x).numpy(), module(x).detach().numpy())


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 8)

    def forward(self, ids, mask, scale):
        rows = self.table(ids) * scale
        return {"masked": rows.masked_fill(mask[..., None], 0), "sum": rows.sum(-1)}


def test_keyword_inputs_of_several_types_and_several_outputs():
    module, ids = Lookup(), torch.randint(5, (2, 6))
    inputs = {"ids": ids, "mask": ids > 2, "scale": 3.0}
    outputs = mlir_rl.optimize(mlir_rl.from_torch(module, inputs), 0).kernel(ids, inputs["mask"])
    for got, want in zip(outputs, module(**inputs).values(), strict=True):
        assert_close(got.numpy(), want.detach().numpy())


def test_the_command_writes_weights_beside_the_program(capsys, tmp_path):
    module, x = nn.Sequential(nn.Linear(64, 96), nn.Tanh()), torch.randn(3, 64)
    torch.export.save(torch.export.export(module, (x,)), tmp_path / "my net.pt2")
    report = json.loads(command(capsys, "import", tmp_path / "my net.pt2", "--json"))
    program = Program.from_file(report["program"])
    assert len(program.code) < 4000
    assert_matches(program, module, x)
    (tmp_path / "my net.linalg.weights.npz").unlink()
    assert "its weights are missing" in refusal(capsys, "optimize", report["program"])


class Scan(nn.Module):
    def forward(self, x):
        return torch.cumsum(x + 1, 0)


@pytest.mark.parametrize(
    ("module", "shape", "cause"),
    [
        (Scan(), (4, 4), r"cumsum.*test_pytorch.py:\d+.* cannot be lowered"),
        (nn.Sequential(nn.Linear(4, 4), nn.Dropout()), (4, 4), r"call module.eval\(\) first"),
        (nn.Linear(4, 4), (4, 5), "cannot trace it on these inputs"),
    ],
)
def test_what_cannot_be_imported_is_named(module, shape, cause):
    with pytest.raises(MlirRLError, match=cause):
        mlir_rl.from_torch(module, torch.randn(shape))


def test_a_file_that_is_no_export_is_refused(capsys, tmp_path):
    (tmp_path / "text.pt2").write_text("hello")
    assert "text.pt2: it is no file of torch.export.save" in refusal(capsys, "import", tmp_path / "text.pt2")


@pytest.mark.parametrize(("package", "extra"), [("torch_mlir", "torch-import"), ("jaxlib", "stablehlo")])
def test_a_missing_extra_names_the_install_command(monkeypatch, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(MlirRLError, match=rf"pip install .*\[{extra}\]"):
        mlir_rl.from_stablehlo("") if extra == "stablehlo" else mlir_rl.from_torch(nn.ReLU(), torch.ones(1))
