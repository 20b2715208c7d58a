"""Evolutionary search. Thousands of schedules are bred against the estimate, and the best of them against the clock."""

from collections.abc import Hashable, Sequence
from random import Random
from typing import NamedTuple, TypeVar

from mlir_rl.schedule.schedule import Plan, Schedule
from mlir_rl.search.driver import Batches, Search
from mlir_rl.search.sketches import sketches
from mlir_rl.search.space import Space, structure_key
from mlir_rl.search.sweep import with_other_register_tiles

_KEPT_PER_STRUCTURE = 3
_STRUCTURES = 48
_SKETCHES_MEASURED = 6
_REGISTER_TILES_MEASURED = 8
_Item = TypeVar("_Item")


class _Pace(NamedTuple):
    children: int
    unrelated: int
    """A batch has that many children of measured schedules, and that many of the population's best."""
    trust: float
    """The exponent of the estimate's change, in the guess of a child's time."""
    noise: float


_PATIENT, _HURRIED = _Pace(13, 3, 0.7, 0.08), _Pace(6, 2, 0.5, 0.2)
_HURRIED_SECONDS = 5


class Population:
    """The schedules that look fastest, a few of each structure, so that an early one does not crowd out the rest."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._by_structure: dict[Hashable, list[tuple[float, Plan]]] = {}
        self._seen: set[Schedule] = set()
        self._bred = 0
        self._ranked: list[list[tuple[float, Plan]]] = []

    def breed(self, number: int) -> None:
        space, random = self._space, self._space.random
        if number % 16 == 0 or not self._ranked:
            self._ranked = self._structures()[:_STRUCTURES]
        self._bred += 1
        if self._bred <= 12 or len(self._seen) < 12 or random.random() < 0.03:
            self.add(space.mutated(space.fused()) if number % 2 else space.fused())
        else:
            parents = [random.choice(_favouring_first(self._ranked, random))[1] for _ in range(2)]
            self.add(space.crossed(*parents) if random.random() < 0.1 else space.mutated(parents[0]))

    def sketch(self, few: bool = False) -> list[Plan]:
        """Add the schedules that rules build, and give them, the most promising first."""
        for plan in (plans := sorted(sketches(self._space, few), key=self._space.estimate)):
            self.add(plan)
        return plans

    def consult(self, sampling: bool = True) -> None:
        """Add the policy's schedules, if there is a policy."""
        for plan in (*self._space.likeliest, *(self._space.samples if sampling else ())):
            self.add(plan)

    def add(self, plan: Plan) -> None:
        if plan.schedule not in self._seen and self._space.allows(plan):
            self._seen.add(plan.schedule)
            kept = self._by_structure.setdefault(structure_key(plan), [])
            kept[:] = sorted([*kept, (self._space.estimate(plan), plan)], key=lambda pair: pair[0])[
                :_KEPT_PER_STRUCTURE
            ]

    def members(self) -> list[tuple[float, Plan]]:
        """Each with its estimate."""
        return [pair for kept in self._by_structure.values() for pair in kept]

    def leaders(self) -> list[Plan]:
        """The best of each structure, the most promising first."""
        return [kept[0][1] for kept in self._structures()]

    def best(self) -> Plan:
        """The schedule that looks fastest, or the root if there is no other."""
        offers = (pair for pair in self.members() if pair[1].schedule.steps)
        return min(offers, key=lambda pair: pair[0], default=(0, self._space.root))[1]

    def promising(self, search: Search, count: int) -> list[Plan]:
        """The best unmeasured plan of each structure. One that has been measured is judged by how that went."""
        ratios = {}
        for key, kept in self._by_structure.items():
            if measured := [search.time_of(plan) / cycles for cycles, plan in kept if plan.schedule in search.tried]:
                ratios[key] = min(measured) * 1.03 ** len(measured)
        hopeful = sorted(ratios.values())[len(ratios) // 4] if ratios else 1.0
        offers = [
            next(((c * ratios.get(key, hopeful), plan) for c, plan in kept if plan.schedule not in search.tried), None)
            for key, kept in self._by_structure.items()
        ]
        return [plan for _, plan in sorted(filter(None, offers), key=lambda pair: pair[0])[:count]]

    def _structures(self) -> list[list[tuple[float, Plan]]]:
        return sorted(self._by_structure.values(), key=lambda kept: kept[0][0])


def evolutionary(search: Search) -> Batches:
    """With a guide, it starts from the policy's schedules, and the estimate is the cost model's."""
    space, budget = search.space, search.budget
    population = Population(space)
    sketched = population.sketch()[:_SKETCHES_MEASURED]
    if space.guide:
        population.consult()
        yield [*population.promising(search, 4), *space.likeliest, *sketched]
    else:
        yield sketched
    yield search.untried(with_other_register_tiles(space, search.best.plan))[:_REGISTER_TILES_MEASURED]
    # The policy has already found what the estimate likes, so a few seconds are better spent on that estimate's faults.
    pace = _HURRIED if space.guide and budget.seconds < _HURRIED_SECONDS else _PATIENT
    if pace is _PATIENT:
        for number in budget.timed_range(int(min(5000, 20 * budget.measurements)), 0.12):
            population.breed(number)
        yield population.promising(search, 10 if space.guide else 20)
    while True:
        for number in budget.timed_range(100, 0.004):
            population.breed(number)
        yield [*_children(search, population, pace), *population.promising(search, pace.unrelated)]


def _children(search: Search, population: Population, pace: _Pace) -> list[Plan]:
    """A child's time is guessed from its parent's, since the estimate is better at changes than at totals."""
    space, random = search.space, search.space.random
    ranked = search.ranked()
    leaders = {structure_key(each.plan): each for each in reversed(ranked[:200])}
    elite = sorted({*ranked[:6], *sorted(leaders.values(), key=lambda t: t.time_ns)[:6]}, key=lambda t: t.time_ns)
    guesses: dict[Schedule, tuple[float, Plan]] = {}
    for _ in search.budget.timed_range(12 * pace.children * bool(elite), 0.006):
        parent, other = (_favouring_first(elite, random) for _ in range(2))
        child = space.crossed(other.plan, parent.plan) if random.random() < 0.1 else space.mutated(parent.plan)
        if random.random() < 0.25:
            child = space.mutated(child)
        if child.schedule not in search.tried:
            population.add(child)
            change = space.estimate(child) / space.estimate(parent.plan)
            noise = random.lognormvariate(0, pace.noise)
            guesses[child.schedule] = (parent.time_ns * change**pace.trust * noise, child)
    return [plan for _, plan in sorted(guesses.values(), key=lambda pair: pair[0])[: pace.children]]


def _favouring_first(items: Sequence[_Item], random: Random) -> _Item:
    return items[int((len(items) + 1) ** random.random()) - 1]
