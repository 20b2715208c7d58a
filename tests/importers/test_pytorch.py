import json
import random
import sys

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import mlir_rl
from mlir_rl import MlirRLError, Program
from tests.importers.torch_cases import CASES
from tests.support import assert_close, command, random_plan, refusal


class Residual(nn.Module):
    def __init__(self, branch, shortcut=None):
        super().__init__()
        self.branch, self.shortcut = branch, shortcut or nn.Identity()

    def forward(self, x):
        return self.branch(x).add_(self.shortcut(x))


def conv_norm(inputs, filters, window, stride=1, groups=1):
    conv, norm = nn.Conv2d(inputs, filters, window, stride, window // 2, 1, groups, False), nn.BatchNorm2d(filters)
    nn.init.kaiming_normal_(conv.weight)
    for name, value in norm.state_dict().items():
        if name != "num_batches_tracked":
            value.uniform_(*((0.5, 1.5) if name in ("weight", "running_var") else (-0.2, 0.2)))
    return nn.Sequential(conv, norm)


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
    assert_close(program.load_example().results[0], module(x).detach().numpy())
    (tmp_path / "my net.linalg.weights.npz").unlink()
    assert "its weights are missing" in refusal(capsys, "optimize", report["program"])


class Special(nn.Module):
    def forward(self, x):
        return torch.special.zeta(x + 1, 2)


@pytest.mark.parametrize(
    ("module", "x", "cause"),
    [
        (Special(), torch.ones(4), r"special_zeta.*test_pytorch.py:\d+, is refused"),
        (lambda x: torch.view_as_complex(x).abs(), torch.ones(3, 2), r"view_as_complex.*py:\d+.*torch.complex64"),
        (lambda x: x.to(torch.float8_e4m3fn).float(), torch.ones(2), r"py:\d+.*torch.float8_e4m3fn is not supported"),
        (lambda x: x.real, torch.ones(2, dtype=torch.complex64), "input 0 is refused: the type torch.complex64"),
        (lambda x: x[x > 0], torch.ones(2), r"aten.index.*py:\d+.*depends on the values in a tensor"),
        (lambda x: x if x.sum() > 0 else -x, torch.ones(2), r"cannot trace it on these inputs, at .*test_pytorch.py"),
        (lambda x: None, torch.ones(2), "gives no tensor"),
        (nn.Sequential(nn.Linear(4, 4), nn.Dropout()), torch.ones(4, 4), r"call module.eval\(\) first"),
        (nn.Linear(4, 4), torch.ones(4, 5), "cannot trace it on these inputs"),
    ],
)
def test_what_cannot_be_imported_is_named(module, x, cause):
    with pytest.raises(MlirRLError, match=cause):
        mlir_rl.from_torch(module, x)


def test_a_file_that_is_no_export_is_refused(capsys, tmp_path):
    (tmp_path / "text.pt2").write_text("hello")
    assert "text.pt2: it is no file of torch.export.save" in refusal(capsys, "import", tmp_path / "text.pt2")


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxlib", None)
    with pytest.raises(MlirRLError, match=r"pip install .*\[stablehlo\]"):
        mlir_rl.from_stablehlo("")


@pytest.mark.parametrize("name", CASES)
def test_the_kernel_equals_eager_pytorch(name):
    function, *inputs = CASES[name]
    got = mlir_rl.compile(mlir_rl.from_torch(function, inputs))(*inputs)
    torch.testing.assert_close(tree_leaves(got), tree_leaves(function(*inputs)), equal_nan=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: nn.functional.embedding(i, x),
        lambda x, i: x.gather(1, i[None]),
        lambda x, i: x.index_add(0, i, x[:1]),
        lambda x, i: x.scatter(1, i[None], 0.0),
        lambda x, i: nn.functional.one_hot(i, 4),
        lambda x, i: x[:, i - 4],
    ],
)
def test_an_index_out_of_range_raises_as_in_pytorch(function):
    x = torch.randn(4, 4)
    kernel = mlir_rl.compile(mlir_rl.from_torch(function, (x, torch.tensor([1]))))
    for index in (-1, 8, 10**9):
        with pytest.raises(IndexError):
            kernel(x, torch.tensor([index]))
    torch.testing.assert_close(kernel(x, torch.tensor([3])), function(x, torch.tensor([3])))


def test_bf16_and_unsigned_weights_and_the_example_survive_saving(tmp_path):
    layer, offsets = nn.Linear(4, 1).bfloat16(), torch.tensor([200, 1, 2, 255], dtype=torch.uint8)
    x = torch.tensor([[1, 2, 130, 0]], dtype=torch.uint8)

    def function(x):
        return layer((x + offsets).bfloat16()), x + offsets

    program, wanted = mlir_rl.from_torch(function, x), [each.detach() for each in function(x)]
    layer.weight.detach().zero_()
    program.save(tmp_path / "net.mlir")
    program = Program.from_file(tmp_path / "net.mlir")
    torch.testing.assert_close(list(mlir_rl.compile(program)(x)), wanted)
    example = program.load_example()
    assert [str(each.dtype) for each in (*example.arguments, *example.results)] == ["uint8", "bfloat16", "uint8"]
    assert [each.tolist() for each in example.results] == [each.tolist() for each in wanted]


def test_a_seeded_slice_of_opinfo():
    from benchmarks import opinfo  # It takes seconds to load.

    generator = random.Random(0)
    for name in generator.sample(opinfo.COMMON, 12):
        dtypes = [getattr(torch, each) for each in opinfo.DTYPES]
        dtype = generator.choice([each for each in dtypes if opinfo.OPS[name].supports_dtype(each, "cpu")])
        verdicts = opinfo.check(opinfo.cases_of(name, dtype, 2))
        assert {verdict for verdict, _ in verdicts} == {"right"}, (name, dtype, verdicts)
