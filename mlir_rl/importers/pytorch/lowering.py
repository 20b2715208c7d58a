"""The importer's side: from an exported program to linalg. torch-mlir cannot share a process with our MLIR."""

import re
from pathlib import Path

import torch
from torch.fx import Graph, Node
from torch_mlir import ir
from torch_mlir.compiler_utils import OutputType, TorchMlirCompilerError
from torch_mlir.extras.fx_decomp_util import get_decomposition_table
from torch_mlir.fx import stateless_fx_import

from mlir_rl.errors import ProgramError
from mlir_rl.importers.isolation import summary_of
from mlir_rl.importers.lowered import Lowered, is_lowered
from mlir_rl.importers.pytorch.decompositions import DECOMPOSITIONS
from mlir_rl.importers.pytorch.freezing import frozen

_NODE = re.compile(r'node_([0-9]+)"?:')
_FRAME = re.compile(r'File "([^"]+)", line ([0-9]+)')
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parent))


def lower(origin: str, path: Path) -> Lowered:
    try:
        with path.open("rb") as file:
            exported = torch.export.load(file)
    except Exception as error:
        cause = f"it is no file of torch.export.save, or this PyTorch cannot read it: {summary_of(error)}"
        raise ProgramError(f"{origin}: {cause}") from None
    with torch.no_grad():
        graph, weights = frozen(exported.run_decompositions(get_decomposition_table() | DECOMPOSITIONS), origin)
    return Lowered(_linalg(graph, origin), {name: value.numpy() for name, value in weights.items()})


def _linalg(graph: Graph, origin: str) -> str:
    described = [_described(node) for node in graph.nodes]
    for number, node in enumerate(graph.nodes):
        node.stack_trace = f'File "node_{number}", line 1, in main'  # MLIR's locations then lead back to the node

    def refusal(location: str, cause: str) -> ProgramError:
        found = _NODE.search(location)
        return ProgramError(f"{origin}: {described[int(found[1])] if found else 'it'} cannot be lowered: {cause}")

    def check(op: ir.Operation) -> ir.WalkResult:
        if not is_lowered(op.name):
            left.append(refusal(str(op.location), f"torch-mlir leaves {op.name}, which is no upstream op"))
        return ir.WalkResult.ADVANCE

    try:
        module = stateless_fx_import(torch.fx.GraphModule({}, graph), OutputType.LINALG_ON_TENSORS)
    except TorchMlirCompilerError as error:
        line = next((line for line in str(error).splitlines() if _NODE.search(line)), summary_of(error))
        raise refusal(line, _NODE.split(line)[-1].lstrip("0123456789:) ")[:200]) from None
    left: list[ProgramError] = []
    module.operation.walk(check)
    if left:
        raise left[0]
    return str(module)


def _described(node: Node) -> str:
    """The op, and the innermost line of the user's code that leads to it."""
    frames = [frame for frame in _FRAME.findall(node.stack_trace or "") if not frame[0].startswith(_LIBRARIES)]
    modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    place = ":".join(frames[-1]) if frames else modules[-1] if modules else node.name
    return f"{node.target}, at {place},"
