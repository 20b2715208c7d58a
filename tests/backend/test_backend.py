import gc
import re
import subprocess
import sys
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.profiler import profile
from torch.testing import assert_close

from mlir_rl.backend import dispatch, segments
from mlir_rl.backend.budget import SharedBudget

pytestmark = pytest.mark.filterwarnings("error:.*falls back")


@pytest.fixture
def budgets(monkeypatch):
    """The budget that each compiled program was given. None is spent."""
    given, optimize = [], segments.optimize

    def recording(program, budget, **settings):
        given.append(budget)
        return optimize(program, 0, **settings)

    monkeypatch.setattr(segments, "optimize", recording)
    return given


def compiled(model, dynamic=None, fullgraph=False, **options):
    options = {"threads": 1, **options}
    return torch.compile(model, backend="mlir_rl", dynamic=dynamic, fullgraph=fullgraph, options=options)


def ops_run_by_pytorch(call, *arguments):
    with profile() as trace:
        call(*arguments)
    return {event.name.removeprefix("aten::") for event in trace.events()}


def mlp():
    return nn.Sequential(nn.Linear(24, 40), nn.LayerNorm(40), nn.GELU(), nn.Linear(40, 8)).eval()


def test_keywords_and_structured_outputs_pass_through(logged):
    model = mlp()

    def step(x, *, scale):
        return {"y": model(x) * scale, "rows": x.shape[0], "nothing": None}

    fast, x = compiled(step), torch.randn(5, 24)
    assert_close(fast(x, scale=2.0), step(x, scale=2.0))
    assert not {"addmm", "mul", "gelu"} & ops_run_by_pytorch(lambda: fast(x, scale=2.0))
    assert not logged()


@torch.library.custom_op("tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("middle", "named"),
    [
        (lambda x: torch.fft.rfft(x).abs()[:, :12].repeat(1, 2), "fft_rfft"),
        (halve, "halve"),
        (lambda x: torch.linalg.inv(x[:, :6] + 4 * torch.eye(6)).repeat(1, 4), "linalg_inv"),
        (lambda x: x.repeat(1, 100).cumsum(1)[:, :24], "faster"),
        (lambda x: nn.functional.dropout(x, 0.3), "random"),
    ],
)
def test_an_op_that_we_lack_runs_in_pytorch_and_the_rest_is_ours(middle, named, logged):
    first, last = nn.Linear(16, 24), nn.Linear(24, 4)

    def step(x):
        return last(middle(first(x).relu()))

    fast, x = compiled(step), torch.randn(6, 16)
    for seed in (1, 2):
        torch.manual_seed(seed)
        expected, after = step(x), torch.rand(1)
        torch.manual_seed(seed)
        assert_close((fast(x), torch.rand(1)), (expected, after))
    assert "addmm" not in ops_run_by_pytorch(fast, x)
    (line,) = logged()
    assert named in line and "% of its work" in line and re.search(r", at \S*test_backend.py:", line)


def test_pytorch_still_raises_for_a_singular_matrix():
    fast = compiled(lambda x: torch.linalg.inv(x * 2) + 1)
    fast(torch.eye(3))
    with pytest.raises(torch.linalg.LinAlgError):
        fast(torch.zeros(3, 3))


@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_own_transformer_layers_are_compiled(norm_first, logged):
    activation = "gelu" if norm_first else "relu"
    layer = nn.TransformerEncoderLayer(16, 2, 24, 0.1, activation, batch_first=True, norm_first=norm_first).eval()
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    causal = None if norm_first else torch.ones(5, 5, dtype=torch.bool).triu(1)

    def step(x):
        return layer(x, causal, padding), layer.self_attn(x, x, x, need_weights=norm_first)

    assert_close(compiled(step)(x), step(x))
    assert not logged()


def test_sizes_that_depend_on_values_stay_with_pytorch():
    def step(x):
        return (x * 2)[x > 0].sum() + x, (x + 1).nonzero()

    fast = compiled(step, fullgraph=True)
    for x in torch.randn(2, 7):
        assert_close(fast(x), step(x))


def test_each_shape_is_compiled_once_up_to_a_limit(budgets, monkeypatch, logged):
    monkeypatch.setattr(dispatch, "MOST_SHAPES", 2)
    model = mlp()
    fast = compiled(model, dynamic=True, budget=30)
    for rows in (2, 3, 4, 5, 3, 2):
        assert_close(fast(x := torch.randn(rows, 24)), model(x))
    assert budgets == [30, 0]
    assert ["2 shapes" in line for line in logged()] == [True]


def test_graph_breaks_share_one_budget(budgets):
    first, second = nn.Linear(256, 256), nn.Linear(256, 256)

    def step(x):
        x = first(x)
        torch._dynamo.graph_break()
        return second(x).relu()

    assert_close(compiled(step, budget=20)(x := torch.randn(128, 256)), step(x))
    assert budgets == [10, 10]


def test_a_light_graph_leaves_the_budget_to_those_after_it():
    budget = SharedBudget(60)
    light, heavy = budget.claim("first", True, 1e3), budget.claim("second", False, 1e9)
    assert light < 0.1 and light + heavy == pytest.approx(60)


CHANGES = {
    "in place": lambda model: model[0].weight[3, 5].add_(4),
    "through data": lambda model: model[3].weight.data.mul_(2),
    "new data": lambda model: setattr(model[0].weight, "data", torch.randn(40, 24)),
    "new parameter": lambda model: setattr(model[3], "bias", nn.Parameter(torch.randn(8))),
    "state dict": lambda model: model.load_state_dict(mlp().state_dict()),
}


def test_a_changed_weight_is_noticed():
    model, x = mlp(), torch.randn(5, 24)
    fast = compiled(model)
    for name, change in CHANGES.items():
        before = fast(x)
        change(model)
        assert_close(fast(x), model(x), msg=name)
        assert not torch.allclose(before, model(x))


def test_a_weight_that_keeps_changing_becomes_an_input(budgets):
    with torch.inference_mode():
        model, x = nn.Linear(24, 8), torch.randn(5, 24)
        fast = compiled(model)
        for _ in range(10):
            model.weight.mul_(1.1)
            assert_close(fast(x), model(x))
    assert len(budgets) == 4


def test_equal_layers_keep_their_own_weights_and_a_deleted_one_is_freed(budgets):
    layers, x = [mlp(), mlp()], torch.randn(5, 24)
    fast = compiled(lambda layer, x: layer(x))
    for number in (0, 1, 0, 1):
        assert_close(fast(layers[number], x), layers[number](x))
    assert len(budgets) == 2
    memory = weakref.ref(layers.pop()[0].weight.untyped_storage())
    gc.collect()
    assert memory() is None


def test_a_weight_that_is_not_packed_is_not_copied():
    table, rows = nn.Embedding(5000, 16), torch.tensor([1234, 7])
    fast = compiled(lambda rows: table(rows) + 1)
    fast(rows)
    table.weight.data[1234, 3] = 9
    assert fast(rows)[0, 3] == 10
    with pytest.raises(IndexError, match="index out of range in self"):
        fast(torch.tensor([5000, 0]))


def test_inputs_and_buffers_are_overwritten_as_in_pytorch():
    def step(norm, x, cache, at):
        y = norm(x.relu_())
        cache.index_copy_(0, at, y[:1])
        return cache.sum(0) + y, cache[1:].t()

    def outcome(call):
        torch.manual_seed(0)
        norm, cache, seen = nn.BatchNorm1d(6), torch.zeros(4, 6), []
        for position in range(3):
            total, view = call(norm, x := torch.randn(3, 6), cache, torch.tensor([position]))
            assert view.data_ptr() == cache[1].data_ptr()
            seen += [x, total, view.clone()]
        return seen, cache, norm.state_dict()

    assert_close(outcome(compiled(step)), outcome(step))


def test_a_large_cache_is_updated_where_it_lies(logged):
    def step(cache, row, at):
        cache.index_copy_(0, at, row * 2)
        return cache.sum(0)

    fast, cache, expected = compiled(step), torch.zeros(1024, 128), torch.zeros(1024, 128)
    for at in torch.tensor([[3], [700]]):
        assert_close(fast(cache, row := torch.randn(1, 128), at), step(expected, row, at))
    assert_close(cache, expected)
    ops = ops_run_by_pytorch(fast, cache, row, at)
    assert "index_copy_" in ops and not {"sum", "mul"} & ops and not logged()


def test_a_write_shows_in_another_input_on_the_same_memory():
    def step(a, b):
        a.add_(1)
        return b * 2

    fast, x = compiled(step), torch.zeros(8)
    assert fast(x[:4], x[4:]).tolist() == [0, 0, 0, 0]
    assert fast(x[:4], x[2:6]).tolist() == [4, 4, 0, 0]


def test_a_write_shows_in_a_buffer_on_the_same_memory():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.both = nn.Buffer(torch.zeros(2, 4))
            self.keys = nn.Buffer(self.both[0])

        def forward(self, x):
            self.keys.add_(x)
            return self.both * 2

    fast, eager = compiled(Cache()), Cache()
    for x in torch.randn(6, 4):
        assert_close(fast(x), eager(x))


@torch.inference_mode()
def test_a_write_to_one_row_of_an_inference_buffer_is_seen():
    model = nn.Module()
    model.keys = nn.Buffer(torch.zeros(512, 64))
    fast = compiled(lambda x: x @ model.keys.T)
    for row, x in enumerate(torch.randn(4, 1, 64)):
        model.keys[row] = x
        assert_close(fast(x), x @ model.keys.T)


def test_a_detached_weight_needs_no_gradient():
    model = nn.Linear(2, 2)
    _, detached, itself = compiled(lambda x: (model(x), model.weight.detach(), model.bias))(torch.randn(2))
    assert (detached.requires_grad, itself.requires_grad) == (False, True)


def test_an_absolute_offset_counts_from_the_start_of_the_storage():
    fast, whole = compiled(lambda x: x.as_strided((2,), (1,), 0) + 1), torch.arange(8.0)
    assert [fast(part).tolist() for part in whole.split(4)] == [[1, 2], [1, 2]]


def test_the_two_zeros_are_different_numbers():
    fast = compiled(lambda x, scale: x / scale)
    assert [fast(torch.ones(1), scale).item() for scale in (2.0, 0.0, -0.0)] == [0.5, torch.inf, -torch.inf]


def test_outputs_have_pytorchs_strides_and_share_memory_as_its_do():
    conv = nn.Conv2d(4, 6, 3).to(memory_format=torch.channels_last)

    def step(x):
        y = conv(x)
        return y[:, 1], y, *(x * 2).chunk(2, 1)

    x = torch.randn(2, 4, 7, 7).to(memory_format=torch.channels_last)
    got, expected = compiled(step)(x), step(x)
    assert_close(got, expected)
    assert [each.stride() for each in got[:2]] == [each.stride() for each in expected[:2]]
    got[1].zero_()
    assert not got[0].any()


@pytest.mark.parametrize("between", [lambda x: x, halve])
def test_a_mismatch_warns_and_falls_back(between, monkeypatch):
    from mlir_rl.importers.pytorch.emit.code import RULES

    monkeypatch.setitem(RULES, torch.ops.aten.sin.default, RULES[torch.ops.aten.cos.default])
    fast, x = compiled(lambda x: between(x + 1).sin()), torch.randn(9)
    with pytest.warns(UserWarning, match="does not match PyTorch.*falls back"):
        assert_close(fast(x), between(x + 1).sin())
    assert_close(fast(-x), between(1 - x).sin())


def test_where_gradients_are_needed_pytorch_runs_it_with_one_warning():
    model = mlp()

    def step(x):
        x = model(x)
        torch._dynamo.graph_break()
        return x.square().sum()

    fast, x = compiled(step), torch.randn(5, 24)
    with torch.enable_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got, expected = (torch.autograd.grad(call(x), model[0].weight) for call in (fast, step))
    assert_close(got, expected)
    assert sum("needs gradients" in str(each.message) for each in caught) == 1
    assert_close(fast(x), step(x))
    assert "addmm" not in ops_run_by_pytorch(fast, x)


@pytest.mark.parametrize("threads", [2, 3])
def test_several_threads_are_pytorchs_own(threads, monkeypatch):
    monkeypatch.setattr("mlir_rl.runtime.openmp.runtime", None)
    model = nn.Sequential(*(nn.Linear(200, 200) for _ in range(3)))
    assert_close(compiled(model, threads=threads)(x := torch.randn(130, 200)), model(x))


def test_a_block_without_gradients_is_compiled_while_they_are_on(logged):
    model = mlp()

    def step(x):
        with torch.no_grad():
            return model(x)

    with torch.enable_grad():
        fast, x = compiled(step), torch.randn(5, 24, requires_grad=True)
        assert_close(fast(x), step(x))
        assert torch.is_grad_enabled() and "addmm" not in ops_run_by_pytorch(fast, x) and not logged()


def test_autocast_gives_pytorchs_type(logged):
    model, x = mlp(), torch.randn(5, 24)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(compiled(model)(x), model(x), atol=0.02, rtol=0.02)
    assert not logged()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budgett": 1}, "none of budget, threads"),
        ({"threads": 0}, "threads=0"),
        ({"policy": "absent.pt"}, "absent.pt"),
    ],
)
def test_a_bad_option_is_an_error(options, message):
    with pytest.raises(RuntimeError, match=message):
        compiled(mlp(), **options)(torch.randn(5, 24))


_SCRIPT = """
import sys, torch
model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(3)))
assert "mlir_rl" not in sys.modules
fast, x = torch.compile(model, backend="mlir_rl"), torch.randn(4, 32)
if sys.argv[1] == "second":
    import mlir_rl.compiler.objects
    mlir_rl.compiler.objects.compile_object = None
with torch.no_grad():
    torch.testing.assert_close(fast(x), model(x))
"""


@pytest.mark.slow
def test_it_is_found_with_no_import_and_a_second_process_compiles_nothing():
    for turn in ("first", "second"):
        done = subprocess.run([sys.executable, "-c", _SCRIPT, turn], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
