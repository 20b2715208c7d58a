"""One flat `Discrete` space for every kind of decision."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlir_rl.env.versions import VERSIONS
from mlir_rl.errors import MlirRLError
from mlir_rl.registry import DEFAULT_ID, presets
from mlir_rl.schedule.actions import ACTIONS, CUSTOM
from mlir_rl.schedule.transformation import WHOLE, Choice, Menu

Order = Sequence[str | Sequence[str]]
PINNED = ("actions", "sizes", "max_loops", "max_operands", "feature_version")


def default_menu(threads: int = 1) -> Menu:
    return menu_of(presets()[DEFAULT_ID], threads)


def menu_of(arguments: Mapping[str, Any], threads: int) -> Menu:
    """From an environment's keyword arguments."""
    return make_menu(*(arguments[key] for key in PINNED), threads=threads, order=arguments.get("order"))  # type: ignore[misc]


def spaces_of(menu: Menu) -> dict[str, Any]:
    """The arguments that give an environment's observations and actions their meaning."""
    names = [action.name for action in menu.actions]
    return dict(
        zip(PINNED, (names, list(menu.sizes), menu.max_loops, menu.max_operands, menu.feature_version), strict=True)
    )


def make_menu(
    actions: Sequence[str],
    sizes: Sequence[int],
    max_loops: int,
    max_operands: int,
    feature_version: int,
    threads: int,
    order: Order | None = None,
) -> Menu:
    """`stop` is always on the menu, so that every op can end."""
    if feature_version not in tuple(VERSIONS):
        raise MlirRLError(f"feature_version must be {' or '.join(map(str, VERSIONS))}, not {feature_version!r}")
    names = dict.fromkeys([*_listed(actions), "stop"])
    known = ACTIONS | CUSTOM if feature_version == 1 else ACTIONS | CUSTOM | ACTIONS
    for name in names:
        if name not in known:
            raise MlirRLError(f"actions: there is no {name!r}; the choices are {', '.join(known)}")
    counts = {"sizes": sizes, "max_loops": [max_loops], "max_operands": [max_operands], "threads": [threads]}
    for name, values in counts.items():
        for value in values:
            if not isinstance(value, int) or value < 1:
                raise MlirRLError(f"{name}: expected a whole number of at least 1, not {value!r}")
    stages = None if order is None else tuple(frozenset(map(str, _listed(stage))) for stage in _listed(order))
    for name in frozenset().union(*stages or ()) - names.keys():
        raise MlirRLError(f"order: {name!r} is not among the actions, which are {', '.join(names)}")
    offered = tuple(known[name] for name in names)
    draft = VERSIONS[feature_version].draft
    return Menu(offered, tuple(sorted({1, *sizes})), max_loops, max_operands, feature_version, draft, threads, stages)


def _listed(items: Any) -> list[Any]:
    return list(items) if isinstance(items, Iterable) and not isinstance(items, str) else [items]


class ActionTable:
    """Transformations, then sizes ("the whole loop" first), then loops, then operands."""

    def __init__(self, menu: Menu) -> None:
        self.meanings = [
            *(("transformation", number) for number in range(len(menu.actions))),
            *(("size", size) for size in (WHOLE, *menu.sizes)),
            *(("loop", loop) for loop in range(menu.max_loops)),
            *(("operand", operand) for operand in range(menu.max_operands)),
        ]
        self.names = (
            *(action.name for action in menu.actions),
            *(f"size_{size or 'whole'}" for size in (WHOLE, *menu.sizes)),
            *(f"loop_{loop}" for loop in range(menu.max_loops)),
            *(f"operand_{operand}" for operand in range(menu.max_operands)),
        )
        self._numbers: dict[str, dict[int, int]] = {}
        for number, (kind, option) in enumerate(self.meanings):
            self._numbers.setdefault(kind, {})[option] = number

    def __len__(self) -> int:
        return len(self.meanings)

    def mask(self, choice: Choice) -> NDArray[np.bool_]:
        mask, numbers = bytearray(len(self.meanings)), self._numbers[choice.kind]
        for option in choice.options:
            mask[numbers[option]] = 1
        return np.frombuffer(mask, bool)

    def number(self, choice: Choice, option: int) -> int:
        return self._numbers[choice.kind][option]

    def option(self, choice: Choice, action: int) -> int | None:
        """What `action` picks in `choice`; None if it is illegal."""
        if not 0 <= action < len(self.meanings):
            return None
        kind, option = self.meanings[action]
        return option if kind == choice.kind and option in choice.options else None
