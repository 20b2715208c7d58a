"""The transformations that are legal now, for a reader."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from random import Random
from typing import NamedTuple

from mlir_rl.schedule.cursor import Cursor

_MOST_LISTED, _SAMPLES, _EXAMPLES = 8, 16, 3
_EFFECTS = {
    "fuse": "computes that op inside this one, with no buffer between them",
    "fold": "reads that operand from the tensor that it was reshaped or sliced from",
    "layout": "stores that operand with that loop's dimension contiguous, whole or in blocks of a size",
    "winograd": "computes a 3x3 convolution in square tiles of that size, with fewer multiplications",
    "img2col": "copies the windows of a convolution out, which makes it a matrix product",
    "flatten": "merges neighbouring loops that walk memory as one",
    "split": "reduces each chunk of that size apart, in a new op",
    "vectorize": "keeps a tile of these sizes in registers; the first loop is across vector lanes, the rest unrolled",
    "unroll": "unrolls that many iterations of a reduction loop",
    "tile": "adds outer loops that step over tiles of these sizes, so that a tile's data stays in a cache",
    "interchange": "reorders the outermost loops, from the outside in",
    "pack": "copies the tile of that operand into the order in which it is read",
    "prefetch": "fetches that operand into the cache, so many steps ahead",
    "fuse_tile": "computes that op one tile at a time, inside this op's tile",
    "parallelize": "like tile, and shares the tiles among the threads",
    "stop": "leaves this op as it is, and goes on to the next",
}


class Move(NamedTuple):
    name: str
    effect: str
    examples: list[str]
    """Each is legal. Where there are few enough, these are all."""
    is_complete: bool
    sizes: dict[int, list[int]]
    """For each loop, sizes that are legal beside some choice of the others."""


def legal_moves(cursor: Cursor) -> list[Move]:
    return [_move(cursor, option) for option in cursor.choice.options]


def _move(cursor: Cursor, option: int) -> Move:
    action = cursor.menu.actions[option]
    effect = _EFFECTS.get(action.name) or " ".join((action.__doc__ or "").split())
    if len(every := list(islice(_completions(cursor, option), _MOST_LISTED + 1))) <= _MOST_LISTED:
        return Move(action.name, effect, list(dict.fromkeys(every)), True, {})
    random, sizes, examples = Random(0), defaultdict[int, set[int]](set), dict[str, None]()
    whole = cursor.draft.view(action).nest.tile
    for _ in range(_SAMPLES):
        trial = cursor.copy()
        made = trial.choose(option)
        while made is None:
            if (choice := trial.choice).loop is not None:
                sizes[choice.loop].update(each * choice.unit or whole[choice.loop] for each in choice.options)
            made = trial.choose(random.choice(choice.options))
        examples[str(made)] = None
    return Move(action.name, effect, list(examples)[:_EXAMPLES], False, {n: sorted(sizes[n]) for n in sorted(sizes)})


def _completions(cursor: Cursor, option: int) -> Iterator[str]:
    trial = cursor.copy()
    if (made := trial.choose(option)) is not None:
        yield str(made)
        return
    for following in trial.choice.options:
        yield from _completions(trial, following)
