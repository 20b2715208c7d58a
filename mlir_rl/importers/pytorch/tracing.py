"""Tracing an exported program again, into primitive ops that change no tensor in place."""

import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode, dispatch_functionalize
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.traceback import preserve_node_meta

from mlir_rl.errors import ProgramError
from mlir_rl.importers.isolation import summary_of
from mlir_rl.importers.pytorch.decompositions import decompositions
from mlir_rl.importers.pytorch.emit.graph import problem_with
from mlir_rl.importers.pytorch.layers import LAYERS
from mlir_rl.importers.pytorch.state import setting

aten = torch.ops.aten
CHANGES_STATE = "call module.eval() first if it is training, or else pass that tensor as an input"
_FRAME = re.compile(r'File "([^"]+)", line ([0-9]+)')
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]))
_STANDARD_LIBRARY = Path(warnings.__file__).parent
_ACTIVATION_NAMES = "relu relu6 hardtanh leaky_relu elu selu celu silu mish hardswish hardsigmoid"
_ACTIVATIONS = {getattr(aten, name + suffix).default for name in _ACTIVATION_NAMES.split() for suffix in ("", "_")}


class Trace(NamedTuple):
    module: GraphModule
    """Takes the constants and then the user's tensors. Each node's `stack_trace` names the user's op and its place."""
    constants: dict[str, Tensor]
    overwritten: list[int]
    """The user's tensors whose new values follow the outputs."""


def trace(
    exported: ExportedProgram,
    origin: str,
    place: str = "",
    all_effects: bool = False,
    more_decompositions: Mapping[Any, Callable[..., Any]] | None = None,
) -> Trace:
    """`place` is for ops that have none of their own. `all_effects` keeps every check, and every write to an input."""
    stored: dict[Any, Any] = {**exported.state_dict, **exported.constants}
    specs = dict(zip(exported.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs, strict=True))
    constants = {node: stored[spec.target] for node, spec in specs.items() if torch.is_tensor(stored.get(spec.target))}
    inputs = [node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
    inputs = [node for node in inputs if torch.is_tensor(node.meta.get("val"))]
    overwritten, functional = list[int](), FunctionalTensorMode()

    def run(*tensors: Tensor) -> list[Tensor]:
        if all_effects:  # Ops that check or print are chained to this token, which keeps them in order.
            functional._tokens[torch._higher_order_ops.effects._EffectType.ORDERED] = torch.zeros(0)
        given = dict(zip([*constants, *inputs], tensors, strict=True))
        before = {node: _unwrapped(tensor) for node, tensor in given.items()}
        interpreter = _Interpreter(exported.graph_module, origin, place)
        results = interpreter.run(*(given.get(node, node.meta.get("val")) for node in specs))
        outputs, by_name = [], {spec.target or node.name: node for node, spec in specs.items()}
        for result, spec in zip(results, exported.graph_signature.output_specs, strict=True):
            if spec.kind != OutputKind.USER_OUTPUT and spec.target in by_name:
                given[by_name[spec.target]] = result
            elif torch.is_tensor(result):
                outputs.append(result)
        for node in (node for node, tensor in given.items() if _unwrapped(tensor) is not before[node]):
            if node in constants:
                raise ProgramError(f"{origin}: a call changes {specs[node].target}; {CHANGES_STATE}")
            if any(each is given[node] for each in outputs):
                continue
            # Activations work in place only to save memory.
            if not all_effects and all(user.target in _ACTIVATIONS for user in node.users):
                warnings.warn(f"{origin}: an activation overwrites an input, which the kernel does not", stacklevel=1)
            else:
                overwritten.append(inputs.index(node))
        return [*outputs, *(given[inputs[number]] for number in overwritten)]

    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()):
        likes = [*constants.values(), *(node.meta["val"] for node in inputs)]
        fakes = [torch.empty_strided(each.shape, each.stride(), dtype=each.dtype) for each in likes]
    # With oneDNN, an LSTM is one opaque op.
    with (
        preserve_node_meta(),
        enable_python_dispatcher(),
        setting(torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled, False),
    ):
        table = {**decompositions(), **(more_decompositions or {})}
        module = make_fx(dispatch_functionalize(run, functional), table, "fake")(*fakes)
    return Trace(module, {node.name: _from_start(tensor) for node, tensor in constants.items()}, overwritten)


def _from_start(tensor: Tensor) -> Tensor:
    """The same strides, at the start of a storage, as the trace takes it to be."""
    return tensor.detach().to("cpu", copy=tensor.storage_offset() > 0)


def _laid_out_as(exported: Any, result: Any) -> Any:
    """Later views count on the strides that PyTorch's own op gives. The two permutations cancel in the program."""
    if not torch.is_tensor(result) or not torch.is_tensor(exported) or problem_with(exported):
        return result
    axes = zip(result.shape, result.stride(), exported.stride(), strict=True)
    if all(size <= 1 or ours == theirs for size, ours, theirs in axes):
        return result
    order = sorted(range(result.dim()), key=exported.stride, reverse=True)
    return result.permute(order).contiguous().permute([order.index(axis) for axis in range(result.dim())])


def is_users_file(path: str) -> bool:
    return not path.startswith((*_LIBRARIES, "<eval_with_key>", "<string>")) and Path(path).parent != _STANDARD_LIBRARY


def _unwrapped(tensor: Any) -> Tensor:
    """The traced value, which is another one once the tensor or a view of it has been written."""
    return FunctionalTensor.from_functional(tensor)


class _Interpreter(Interpreter):
    def __init__(self, module: GraphModule, origin: str, place: str) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._origin, self._place = origin, place

    def run_node(self, node: Node) -> Any:
        if node.op != "call_function":
            value = super().run_node(node)
            if isinstance(value, GraphModule):
                return lambda *inputs: _Interpreter(value, self._origin, self._place).run(*inputs)
            return value
        described = node.meta.setdefault("described", self._described(node))
        node.stack_trace = described  # The nodes that it becomes inherit this.
        try:
            result = super().run_node(node)
            is_new = isinstance(node.target, OpOverload) and not any(
                each.alias_info for each in node.target._schema.returns
            )
            with self._set_current_node(node):
                return _laid_out_as(node.meta.get("val"), result) if is_new else result
        except ProgramError:
            raise
        except Exception as error:
            raise ProgramError(f"{self._origin}: {described} is refused: {summary_of(error)}") from error

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target == aten._assert_tensor_metadata.default:  # Under autocast, export records the types without it.
            return None
        # PyTorch would take these apart in its own way before a table of decompositions sees them.
        if target in LAYERS and target._can_decompose():
            target = LAYERS[target]
        return target(*args, **kwargs)

    def _described(self, node: Node) -> str:
        """The op, and the innermost line of the user's code that leads to it."""
        frames = [frame for frame in _FRAME.findall(node.stack_trace or "") if is_users_file(frame[0])]
        modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
        return f"{node.target}, at {':'.join(frames[-1]) if frames else self._place or (modules or [node.name])[-1]},"
