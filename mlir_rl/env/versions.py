"""What each `feature_version` of an environment id stands for."""

from typing import NamedTuple

from mlir_rl.env.observation import Observer
from mlir_rl.env.v0.draft import OutsideIn
from mlir_rl.env.v0.observation import ObserverV0
from mlir_rl.machine import Machine
from mlir_rl.schedule.draft import Draft
from mlir_rl.schedule.inside_out import InsideOut
from mlir_rl.schedule.transformation import Menu


class Version(NamedTuple):
    id: str
    """The environment id whose spaces the shipped policy of this version has."""
    draft: type[Draft]
    observer: type[Observer | ObserverV0]


VERSIONS = {1: Version("MlirRL-v0", OutsideIn, ObserverV0), 2: Version("MlirRL-v1", InsideOut, Observer)}


def observer_for(menu: Menu, machine: Machine) -> Observer | ObserverV0:
    return VERSIONS[menu.feature_version].observer(menu, machine)
