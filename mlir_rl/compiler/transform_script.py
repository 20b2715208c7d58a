"""A schedule as a script in the transform dialect, where upstream's ops can express it."""

from collections.abc import Iterator
from itertools import count

from mlir import ir

from mlir_rl.ir.bindings import ANY_OP, TAG, fresh_context
from mlir_rl.ir.operation import Operation
from mlir_rl.schedule.actions.fuse import Fuse
from mlir_rl.schedule.nest import Nest
from mlir_rl.schedule.schedule import Plan
from mlir_rl.schedule.tree import For, loop_tree

_UPSTREAM = ("tile", "parallelize", "interchange", "unroll", "vectorize")


def obstacle(plan: Plan) -> str | None:
    """Why there can be no script, if so."""
    operations = plan.state.program.operations
    for _, transformation in plan.schedule.steps:
        if type(transformation) is Fuse and transformation.producer in operations:
            if operations[transformation.producer].operation_name != "linalg.fill":
                return (
                    f"upstream fuses {transformation.producer} into tiles, not into the body as {transformation} does"
                )
        elif transformation.name not in _UPSTREAM:
            return f"no upstream op does what {transformation} does"
    for nest in _changed(plan):
        if cause := _nest_obstacle(nest, operations[nest.tag]):
            return f"{nest.tag}: {cause}"
    return None


def transform_script(plan: Plan) -> str:
    """One module with the program and the script, for `mlir-opt --transform-interpreter`."""
    names = (f"%{number}" for number in count())
    lines = [line for nest in _changed(plan) for line in _lines(nest, names)]
    header = f"transform.named_sequence @__transform_main(%root: {ANY_OP} {{transform.readonly}})"
    body = "\n".join([*lines, "transform.yield"])
    with fresh_context():
        module = ir.Module.parse(plan.state.program.code)
        script = ir.Module.parse(f"module attributes {{transform.with_named_sequence}} {{\n{header} {{\n{body}\n}}\n}}")
        module.operation.attributes["transform.with_named_sequence"] = ir.UnitAttr.get()
        module.body.append(script.body.operations[0])
        return str(module)


def _changed(plan: Plan) -> list[Nest]:
    tags = dict.fromkeys(tag for tag, _ in plan.schedule.steps)
    return [plan.state.nests[tag] for tag in tags]


def _nest_obstacle(nest: Nest, operation: Operation) -> str | None:
    accesses = (*operation.loads, *operation.stores)
    indices = [index for access in accesses for index in access.indices]
    if any(index.digits or index.offset or min(index.strides.values(), default=1) < 0 for index in indices):
        return "upstream tiles an index with an offset, a negative stride, floordiv or mod wrongly"
    if nest.unrolled:
        permuted = (len({index.loop for index in each.indices} - {None}) == len(each.indices) for each in accesses)
        if not all(permuted) or nest.compute.combiners is None:
            return "upstream vectorizes only plain indices and associative reductions"
    kinds = [level.reduction for level in loop_tree(nest).loops]
    if nest.fused and (kinds != sorted(kinds) or not nest.compute.updates or operation.producers != nest.fused[:1]):
        return "upstream can fuse only the fill of a reduction with no other producer, and only outside its loops"
    return None


def _lines(nest: Nest, names: Iterator[str]) -> Iterator[str]:
    op = next(names)
    yield f'{op} = transform.structured.match attributes {{{TAG} = "{nest.tag}"}} in %root : ({ANY_OP}) -> {ANY_OP}'
    for levels, kind in _tilings(nest):
        steps = {level.loop: level.step for level in levels}
        sizes = [steps.get(loop, 0) for loop in range(len(nest.tile))]
        if nest.fused and not levels[0].reduction:
            call = f"fuse {op} tile_sizes {sizes}{' {use_forall}' * (kind == 'forall')}"
        else:
            call = f"tile_using_{kind} {op} tile_sizes {sizes}"
        op = next(names)
        yield f"{op}, {next(names)} = transform.structured.{call} : ({ANY_OP}) -> ({ANY_OP}, {ANY_OP})"
    if nest.unrolled:
        yield f"transform.structured.vectorize {op} vector_sizes {list(nest.registers)} : {ANY_OP}"


def _tilings(nest: Nest) -> list[tuple[list[For], str]]:
    """The parallel band as one `forall`, then each other level as one `for`."""
    levels = loop_tree(nest).loops
    shared = [level for level in levels if level.parallel]
    return [(shared, "forall")] * bool(shared) + [([level], "for") for level in levels if not level.parallel]
