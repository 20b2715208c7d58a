"""Simulated rewards: the cost model's time, for a machine that need not be here."""

import numpy as np

from mlir_rl.cost.model import CYCLES_PER_NS, CostModel, shipped_model
from mlir_rl.errors import MlirRLError
from mlir_rl.machine import Machine, Target, host
from mlir_rl.measure.job import Measurement
from mlir_rl.schedule.schedule import Plan
from mlir_rl.schedule.state import State

_KIB, _MIB = 1 << 10, 1 << 20
_AVX2, _AVX512 = (32, 16), (64, 32)
"""The bytes of a vector, and the number of vector registers."""
MACHINES = {
    machine.name: machine
    for machine in (
        Machine("haswell", *_AVX2, (32 * _KIB, 256 * _KIB, 8 * _MIB)),
        Machine("alder-lake", *_AVX2, (48 * _KIB, 1280 * _KIB, 30 * _MIB)),
        Machine("zen3", *_AVX2, (32 * _KIB, 512 * _KIB, 32 * _MIB)),
        Machine("zen4", *_AVX512, (32 * _KIB, 1 * _MIB, 32 * _MIB)),
        Machine("zen5", *_AVX512, (48 * _KIB, 1 * _MIB, 32 * _MIB)),
        Machine("skylake-sp", *_AVX512, (32 * _KIB, 1 * _MIB, 33 * _MIB)),
        Machine("sapphire-rapids", *_AVX512, (48 * _KIB, 2 * _MIB, 105 * _MIB)),
    )
}
HOST, RANDOM = "host", "random"
_CACHE_KIB = ((32, 48), (256, 512, 1024, 1280, 2048), (8 << 10, 16 << 10, 32 << 10, 96 << 10))


class Simulator:
    def __init__(self, machine: str | Machine | None, model: CostModel | None = None) -> None:
        """`model` takes the place of the shipped one."""
        name = machine.strip().lower() if isinstance(machine, str) else machine or HOST
        if not isinstance(name, Machine) and name not in (HOST, RANDOM, *MACHINES):
            raise MlirRLError(f"machine must be one of {', '.join([HOST, RANDOM, *MACHINES])}, not {machine!r}")
        self._choice, self._root_times = name, dict[tuple[str, Machine], int]()
        self._model = model or shipped_model()

    def machine(self, random: np.random.Generator) -> Machine:
        """For one episode."""
        if isinstance(self._choice, Machine):
            return self._choice
        if self._choice != RANDOM:
            return host() if self._choice == HOST else MACHINES[self._choice]
        vector_bytes, registers = (_AVX2, _AVX512)[random.integers(2)]
        l1, l2, l3 = (sizes[random.integers(len(sizes))] * _KIB for sizes in _CACHE_KIB)
        return Machine(RANDOM, vector_bytes, registers, (l1, l2, l3))

    def measure(self, plan: Plan, target: Target) -> Measurement:
        program = plan.state.program
        if (root_ns := self._root_times.get(key := (program.hash, target.machine))) is None:
            root_ns = self._root_times[key] = self._time_ns(State.start(program), target)
        time_ns = self._time_ns(plan.state, target) if plan.schedule.steps else root_ns
        return Measurement("ok", time_ns, machine=target.machine, root_ns=root_ns, simulated=True)

    def _time_ns(self, state: State, target: Target) -> int:
        return round(self._model.cycles(state, target) / CYCLES_PER_NS)
