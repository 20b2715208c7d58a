"""What the agent sees: the current op's features, and the decision that is pending."""

import math

import numpy as np

from mlir_rl.env import columns, features
from mlir_rl.env.columns import Floats, log_scale
from mlir_rl.env.sizes import size_rows
from mlir_rl.machine import Machine, Target
from mlir_rl.schedule.cursor import Cursor
from mlir_rl.schedule.inside_out import InsideOut
from mlir_rl.schedule.transformation import WHOLE, Menu, Stage

Observation = dict[str, Floats]

_KINDS = ("transformation", "size", "loop", "operand")
ASKED_COLUMN, _ANSWERED_SIZE, _PICKED, _PICKED_LAST = range(-len(columns.LoopDecision._fields), 0)


class Observer:
    def __init__(self, menu: Menu, machine: Machine) -> None:
        self._menu, self._target = menu, Target(machine, menu.threads)
        decision = [*(f"picks_{kind}" for kind in _KINDS), *(f"in_{action.name}" for action in menu.actions)]
        self.columns = {
            "loops": (*features.LOOP_COLUMNS, *columns.LoopDecision._fields),
            "operands": (*features.OPERAND_COLUMNS, "picked"),
            "sizes": columns.SizeRow._fields,
            "op": features.OP_COLUMNS,
            "decision": (*decision, "volume", "answers"),
            "machine": columns.MachineFacts._fields,
        }
        rows = {"loops": (menu.max_loops,), "operands": (menu.max_operands,), "sizes": (1 + len(menu.sizes),)}
        self.shapes = {key: (*rows.get(key, ()), len(names)) for key, names in self.columns.items()}
        self._size_rows = {size: row for row, size in enumerate((WHOLE, *menu.sizes))}
        self._machine = features.machine_vector(*self._target)

    def observe(self, cursor: Cursor) -> Observation:
        draft, choice = cursor.draft, cursor.choice
        assert isinstance(draft, InsideOut)
        if cursor.done:
            empty = {key: np.zeros(shape, np.float32) for key, shape in self.shapes.items()}
            return empty | {"machine": self._machine.copy()}
        # Most steps change only the pending decision.
        seen = draft.kept("features", (self._menu, self._target), lambda: self._features(draft))
        loops, operands, op = seen[0].copy(), seen[1].copy(), seen[2].copy()

        spans, sizes, picked = draft.base.state.nest.tile, dict[int, int](), list[int]()
        for asked, option in cursor.answers:
            if asked.loop is not None:
                sizes[asked.loop] = option * asked.unit or spans[asked.loop]
                loops[asked.loop, _ANSWERED_SIZE] = log_scale(2 * sizes[asked.loop])
            elif asked.kind == "loop":
                picked.append(option)
                loops[option, _PICKED] = 1
            elif asked.kind == "operand":
                operands[option, -1] = 1
        if picked:
            loops[picked[-1], _PICKED_LAST] = 1
        decision = np.zeros(self.shapes["decision"], np.float32)
        decision[_KINDS.index(choice.kind)] = 1
        if cursor.action:
            decision[len(_KINDS) + self._menu.actions.index(cursor.action)] = 1
            decision[-2:] = log_scale(math.prod(sizes.values())), min(1, len(cursor.answers) / 8)
        rows = np.zeros(self.shapes["sizes"], np.float32)
        if choice.kind == "size":
            places = [self._size_rows[option] for option in choice.options]
            if choice.loop is None:
                rows[places, 0] = [log_scale(option + 1) for option in choice.options]
            else:
                loops[choice.loop, ASKED_COLUMN] = 1
                rows[places] = self._sizes(cursor, draft, sizes, picked)
        return {
            "loops": loops,
            "operands": operands,
            "sizes": rows,
            "op": op,
            "decision": decision,
            "machine": self._machine.copy(),
        }

    def _features(self, draft: InsideOut) -> tuple[Floats, Floats, Floats]:
        found = features.OpFeatures(draft, self._target)
        return found.loops(*self.shapes["loops"]), found.operands(*self.shapes["operands"]), found.op()

    def _sizes(self, cursor: Cursor, draft: InsideOut, answered: dict[int, int], picked: list[int]) -> Floats:
        assert cursor.action is not None
        nest, spans, stage = draft.state.nest, draft.base.state.nest.tile, cursor.action.stage
        so_far = spans if stage == Stage.STRUCTURE else draft.inner_tile
        tile = tuple([answered.get(loop, size) for loop, size in enumerate(so_far)])
        lane_loop = picked[0] if cursor.action.name == "vectorize" else nest.vector_loop
        registers = None if stage == Stage.REGISTERS else nest.registers
        return size_rows(cursor.choice, nest.compute, spans, tile, registers, lane_loop, self._target)
