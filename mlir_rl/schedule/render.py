"""A loop nest as text for people."""

from mlir_rl.ir.expr import Access
from mlir_rl.schedule.nest import Nest
from mlir_rl.schedule.state import State


def render(state: State) -> str:
    """The current op's nest; every nest once scheduling is done."""
    return render_all(state) if state.done else "\n".join(_lines(state, state.nest))


def render_all(state: State) -> str:
    return "\n".join(line for nest in state.nests.values() if nest.site is None for line in _lines(state, nest))


def _lines(state: State, nest: Nest) -> list[str]:
    operation = state.program.operations.get(nest.tag)
    title = f"{nest.tag}: {operation.operation_name}" if operation else f"{nest.tag}:"
    lines = [title + (f", fused with {', '.join(nest.fused)}" if nest.fused else "")]
    levels = nest.levels()
    depth = 1
    for band in [*range(len(nest.bands)), None]:
        inside = len(nest.bands) if band is None else band
        indent = "  " * depth
        for member in state.nests.values():
            if member.site and member.site[:2] == (nest.tag, inside):
                lines += [indent + line for line in _lines(state, member)]
        lines += [f"{indent}pack {packing.access}" for packing in nest.packings if packing.level == inside]
        for level in (level for level in levels if level.band == band):
            keyword = "parallel for" if band is not None and nest.bands[band].parallel else "for"
            step = f" step {level.step}" if level.step > 1 else ""
            kind = "  (reduction)" if nest.is_reduction(level.loop) else ""
            lines.append(f"{'  ' * depth}{keyword} d{level.loop} in 0..{level.span}{step}{kind}")
            depth += 1
    compute = nest.compute
    statement = f"{_listed(compute.outputs)} <- {_listed(compute.reads) or 'constant'}"
    tile = [
        f"d{loop}={size}{' (vector)' if loop == nest.vector_loop else ''}"
        for loop, size in enumerate(nest.registers)
        if size > 1
    ]
    return [*lines, "  " * depth + statement + (f"  in registers: {', '.join(tile)}" if tile else "")]


def _listed(accesses: tuple[Access, ...]) -> str:
    return ", ".join(map(str, accesses))
