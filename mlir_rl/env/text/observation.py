"""An episode's state, in words."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mlir_rl.env.text.moves import Move
from mlir_rl.ir.compute import Compute
from mlir_rl.ir.expr import Apply, Carried, Constant, Expr, Position
from mlir_rl.machine import Target
from mlir_rl.schedule.cursor import Cursor
from mlir_rl.schedule.render import render
from mlir_rl.schedule.state import State
from mlir_rl.units import duration

_MOST_OPS, _MOST_LINE, _MOST_NEST_LINES = 12, 400, 60
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_RULES = (
    "Ops are scheduled from the last to the first. For each, change its structure first (fuse and the like), then "
    "choose its register tile (vectorize, unroll), then the loops around that (tile, interchange, pack), and stop. "
    "A kind of move cannot come after a later kind. The reward is the logarithm of the speedup.\n"
    "Reply with one move and nothing else. Or reply with a whole schedule, which replaces the moves so far and ends "
    "the episode. It starts with `v1;`, and lists each op's tag, a colon, and its moves from the outside in: "
    "structure, tiles, and vectorize last."
)


def describe(
    cursor: Cursor, target: Target, moves: Sequence[Move], refusal: str, outcome: Mapping[str, Any] | None
) -> str:
    """`outcome` is the last `info`, once the episode has ended."""
    state, machine = cursor.draft.state, target.machine
    caches = ", ".join(f"L{level} {size >> 10} KiB" for level, size in enumerate(machine.caches, 1))
    threads = f"{target.threads} thread{'s' * (target.threads > 1)}"
    sections = [
        f"Your last action was refused, and changed nothing: {_cut(refusal)}" if refusal else "",
        "Make this program run as fast as you can, by transforming its loops.",
        f"Machine: {machine.vector_registers} vector registers of {machine.vector_bytes} bytes; {caches}; {threads}.",
        "\n".join(["Ops:", *_ops(state)]),
        "\n".join(["Loop nest:", *map(_cut, render(state).splitlines()[:_MOST_NEST_LINES])]),
        f"Schedule so far: {str(cursor.plan.schedule)[-10 * _MOST_LINE :]}",
    ]
    if outcome:
        sections.append(_verdict(outcome))
    else:
        sections += ["\n".join(["Legal moves:", *(line for move in moves for line in _move(move))]), _RULES]
    return "\n\n".join(filter(None, sections))


def _verdict(outcome: Mapping[str, Any]) -> str:
    if outcome["status"] != "ok":
        return f"The episode is over. The kernel failed ({outcome['status']}): {_cut(outcome['detail'])}"
    took = f"{duration(outcome['exec_time_ns'])}{', simulated' * outcome['simulated']}"
    return f"The episode is over. The kernel takes {took}, for a speedup of {outcome['speedup']:.2f}."


def _ops(state: State) -> Iterator[str]:
    """Of a long program, those nearest to the current op."""
    order = {tag: number for number, tag in enumerate(state.program.operations)}
    nests = sorted(state.nests.values(), key=lambda nest: (order[nest.source], not nest.helper))
    current = None if state.done else state.nest
    end = min(len(nests), max(_MOST_OPS, next((n + 3 for n, each in enumerate(nests) if each is current), 0)))
    start = max(0, end - _MOST_OPS)
    yield from [f"({start} earlier ops are left out)"] * bool(start)
    for nest in nests[start:end]:
        compute, name = nest.compute, state.program.operations[nest.source].operation_name
        place = " (the current op)" if nest is current else "" if nest.tag in state.pending else " (scheduled)"
        yield f"{nest.tag}{place}: {name}" + (f", fused with {', '.join(nest.fused)}" if nest.fused else "")
        loops = [f"d{n} in 0..{each.extent}{' (reduction)' * each.reduction}" for n, each in enumerate(compute.loops)]
        yield _cut(f"  loops: {', '.join(loops) or 'none'}")
        for number, tensor in enumerate(access.tensor for access in compute.reads):
            producer = state.producers.get(tensor)
            source = f", from {producer}" if producer else ", constant" * (tensor in state.program.constants)
            yield f"  operand {number}: {tensor.name}, {tensor.type_text}{source}"
        yield from (f"  result: {each.tensor.name}, {each.tensor.type_text}" for each in compute.outputs)
        yield from (_cut(f"  {line}") for line in _arithmetic(compute))
    yield from [f"({len(nests) - end} later ops are left out)"] * (end < len(nests))


def _arithmetic(compute: Compute) -> list[str]:
    """A value with several uses gets a name, since written out each time it could double the text at every step."""
    uses = Counter(operand for node in compute.nodes if isinstance(node, Apply) for operand in node.operands)
    texts, named = dict[Expr, str](), list[str]()
    for node in compute.nodes:
        texts[node] = _cut(_expression(node, texts))
        if isinstance(node, Apply) and uses[node] > 1:
            named.append(f"t{len(named)} = {texts[node]}")
            texts[node] = f"t{len(named) - 1}"
    lines = [f"acc{n} starts as {texts[each]}" for n, each in enumerate(compute.starts)]
    lines += [f"in each step of the reduction, acc{n} = {texts[each]}" for n, each in enumerate(compute.updates)]
    lines += [f"{output} = {texts[each]}" for output, each in zip(compute.outputs, compute.results, strict=True)]
    return lines + [f"where {'; '.join(named)}"] * bool(named)


def _expression(node: Expr, texts: Mapping[Expr, str]) -> str:
    match node:
        case Constant(attribute):
            return attribute.partition(" : ")[0]
        case Position(index):
            return f"({index})"
        case Carried(slot):
            return f"acc{slot}"
        case Apply(name, operands):
            short, parts = name.partition(".")[2], [texts[each] for each in operands]
            if short[:-1] in _INFIX and len(parts) == 2:
                return f"({parts[0]} {_INFIX[short[:-1]]} {parts[1]})"
            return f"{short}({', '.join(parts)})"
    return str(node)


def _move(move: Move) -> Iterator[str]:
    if move.is_complete:
        yield f"{' or '.join(move.examples)}: {move.effect}"
        return
    yield f"{move.name}: {move.effect}. For example {' or '.join(move.examples)}"
    yield from (f"  sizes of d{loop}: {', '.join(map(str, sizes))}" for loop, sizes in move.sizes.items())


def _cut(line: str) -> str:
    return line if len(line) <= _MOST_LINE else line[: _MOST_LINE - 3] + "..."
