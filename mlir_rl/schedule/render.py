"""A loop tree as text for people."""

from mlir_rl.ir.expr import Access
from mlir_rl.schedule.state import State
from mlir_rl.schedule.tree import Copy, For, LoopTree, Microkernel, Prefetch, Producer, loop_trees


def render(state: State) -> str:
    """The current op's nest; every nest once scheduling is done."""
    return render_all(state) if state.done else "\n".join(_lines(state, loop_trees(state)[state.nest.tag]))


def render_all(state: State) -> str:
    return "\n".join(line for tree in loop_trees(state).values() if tree.site is None for line in _lines(state, tree))


def _lines(state: State, tree: LoopTree) -> list[str]:
    operation = state.program.operations.get(tree.tag)
    title = f"{tree.tag}: {operation.operation_name}" if operation else f"{tree.tag}:"
    lines, indent = [title + (f", fused with {', '.join(tree.fused)}" if tree.fused else "")], "  "
    for node in tree.nodes:
        match node:
            case For():
                lines.append(indent + _loop(node))
                indent += "  "
            case Producer():
                lines += [indent + line for line in _lines(state, node.tree)]
            case Copy():
                lines.append(f"{indent}pack {node.access}")
            case Prefetch(access, reuses=[_, *_]):
                lines.append(f"{indent}prefetch a share of the next panel of {access}")
            case Prefetch(access, along, distance):
                lines.append(f"{indent}prefetch {access}, {distance * along.step} ahead in d{along.loop}")
            case Microkernel():
                lines.append(indent + _statement(tree, node))
    return lines


def _loop(loop: For) -> str:
    step = f" step {loop.step}" if loop.step > 1 else ""
    return f"{'parallel ' * loop.parallel}for d{loop.loop} in 0..{loop.span}{step}{'  (reduction)' * loop.reduction}"


def _statement(tree: LoopTree, kernel: Microkernel) -> str:
    statement = f"{_listed(tree.compute.outputs)} <- {_listed(tree.compute.reads) or 'constant'}"
    sizes = [(loop, size) for loop, size in enumerate(kernel.sizes) if size > 1]
    tile = ", ".join(f"d{loop}={size}{' (vector)' * (loop == kernel.vector_loop)}" for loop, size in sizes)
    return statement + (f"  in registers: {tile}" if tile else "")


def _listed(accesses: tuple[Access, ...]) -> str:
    return ", ".join(map(str, accesses))
