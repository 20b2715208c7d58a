"""What the agent sees: the current op's features, and the decision that is pending."""

import math

import numpy as np

from mlir_rl.env.v0 import features
from mlir_rl.env.v0.features import Floats, against, scaled
from mlir_rl.machine import Machine
from mlir_rl.schedule.cursor import Cursor
from mlir_rl.schedule.state import State
from mlir_rl.schedule.transformation import WHOLE, Menu, Stage

_KINDS = ("transformation", "size", "loop", "operand")
_ASKED, _ANSWERED_SIZE, _POINTED_AT, _POINTED_AT_LAST = range(features.LOOP_COLUMNS, features.LOOP_COLUMNS + 4)
_SIZE_COLUMNS = 9


class ObserverV0:
    """Keeps the features of the last op that it saw, since most steps change only the pending decision."""

    columns = None
    """They have no names."""

    def __init__(self, menu: Menu, machine: Machine) -> None:
        self._menu, self._machine = menu, machine
        self.shapes = {
            "loops": (menu.max_loops, features.LOOP_COLUMNS + 4),
            "operands": (menu.max_operands, features.OPERAND_COLUMNS),
            "sizes": (1 + len(menu.sizes), _SIZE_COLUMNS),
            "op": (features.OP_COLUMNS,),
            "decision": (len(_KINDS) + len(menu.actions) + 2,),
            "machine": (6,),
        }
        self._size_rows = {size: row for row, size in enumerate((WHOLE, *menu.sizes))}
        widths = [machine.vector_bytes / 64, machine.vector_registers / 32, scaled(menu.threads**2)]
        self._machine_vector = np.array([*widths, *(scaled(size >> 14) for size in machine.caches)], np.float32)
        self._seen: tuple[State, Floats, Floats, Floats] | None = None

    def observe(self, cursor: Cursor) -> dict[str, Floats]:
        if cursor.done:
            empty = {key: np.zeros(shape, np.float32) for key, shape in self.shapes.items()}
            return empty | {"machine": self._machine_vector.copy()}
        state, machine = cursor.plan.state, self._machine
        seen = self._seen  # read once, since forks on other threads share this observer
        if seen is None or seen[0] is not state:
            rows = features.loop_rows(state.nest, machine, *self.shapes["loops"])
            operands = features.operand_rows(state, machine, self._menu.max_operands)
            seen = self._seen = (state, rows, operands, features.op_vector(state, machine))
        loops, operands, op = (array.copy() for array in seen[1:])

        sizes: dict[int, int] = {}
        pointed: list[int] = []
        for choice, option in cursor.answers:
            if choice.loop is not None:
                sizes[choice.loop] = option or state.nest.tile[choice.loop]
                loops[choice.loop, _ANSWERED_SIZE] = scaled(2 * sizes[choice.loop])
            elif choice.kind == "loop":
                pointed.append(option)
                loops[option, _POINTED_AT] = 1
        if pointed:
            loops[pointed[-1], _POINTED_AT_LAST] = 1
        decision = np.zeros(self.shapes["decision"], np.float32)
        decision[_KINDS.index(cursor.choice.kind)] = 1
        if cursor.action:
            decision[len(_KINDS) + self._menu.actions.index(cursor.action)] = 1
            decision[-2:] = scaled(math.prod(sizes.values())), min(1, len(cursor.answers) / 8)
        size_rows = np.zeros(self.shapes["sizes"], np.float32)
        if cursor.choice.loop is not None:
            loops[cursor.choice.loop, _ASKED] = 1
            self._describe_sizes(size_rows, cursor, cursor.choice.loop, sizes, pointed[0] if pointed else None)
        return {
            "loops": loops,
            "operands": operands,
            "sizes": size_rows,
            "op": op,
            "decision": decision,
            "machine": self._machine_vector.copy(),
        }

    def _describe_sizes(
        self, rows: Floats, cursor: Cursor, loop: int, answered: dict[int, int], lane_loop: int | None
    ) -> None:
        """A row for each legal size: what the tile would be like with it."""
        assert cursor.action is not None
        nest, machine = cursor.plan.state.nest, self._machine
        lanes = machine.vector_bytes // nest.compute.widest_bytes
        undecided = nest.registers if cursor.action.stage == Stage.REGISTERS else nest.tile
        others = [answered.get(number, size) for number, size in enumerate(undecided)]
        others[loop] = 1
        touches = features.touches(nest.compute)
        per_iteration = sum(touch.footprint(others) for touch in touches if loop in touch.loops)
        shared = sum(touch.footprint(others) for touch in touches if loop not in touch.loops)
        vectors = math.prod(
            -(-size // lanes) if number == lane_loop else 1 if nest.is_reduction(number) else size
            for number, size in enumerate(others)
        )
        whole, (l1, l2, _) = nest.tile[loop], machine.caches
        described = []
        for option in cursor.choice.options:
            size = option or whole
            trips, touched, wide = -(-whole // size), shared + per_iteration * size, -(-size // lanes)
            registers = vectors * (wide if loop == lane_loop else size) / machine.vector_registers
            described.append(
                (
                    scaled(size),
                    scaled(trips),
                    trips == 1,
                    whole % size == 0,
                    whole / (trips * size),
                    size / (wide * lanes),
                    min(registers, 2) - 1,
                    against(touched, l1),
                    against(touched, l2),
                )
            )
        rows[[self._size_rows[option] for option in cursor.choice.options]] = described
