"""A program's nests, kept so that a step on one of them takes as long in a long program as in a short one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property

from mlir_rl.schedule.nest import Nest


class Nests(Mapping[str, Nest]):
    """By their tags. An op takes many steps in a row, so the nest that changed last is held apart from the others."""

    def __init__(self, settled: dict[str, Nest], latest: Nest | None = None) -> None:
        self._settled, self._latest, self._latest_tag = settled, latest, latest and latest.tag

    def __getitem__(self, tag: str) -> Nest:
        return self._latest if self._latest and tag == self._latest_tag else self._settled[tag]

    def __contains__(self, tag: object) -> bool:
        return tag in self._settled

    def __iter__(self) -> Iterator[str]:
        return iter(self._settled)

    def __len__(self) -> int:
        return len(self._settled)

    def replacing(self, nest: Nest) -> Nests:
        """With `nest` in the place of the one that has its tag."""
        return Nests(self._settled if self._latest_tag in (None, nest.tag) else self._merged, nest)

    def to_dict(self) -> dict[str, Nest]:
        nests = self._settled.copy()  # far quicker than dict(), once a key has been deleted
        if self._latest:
            nests[self._latest.tag] = self._latest
        return nests

    @cached_property
    def _merged(self) -> dict[str, Nest]:
        return self.to_dict()
