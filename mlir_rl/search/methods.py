"""The search methods, by name."""

from functools import partial

from mlir_rl.search.driver import Batches, Method, Search
from mlir_rl.search.evolution import evolutionary

GUIDED = "guided"
"""The one method whose space has a guide."""
_BATCH = 16


def random_search(search: Search) -> Batches:
    """Uniform masked episodes."""
    while True:
        yield [search.space.uniform() for _ in range(_BATCH)]


def beam_search(search: Search, width: int) -> Batches:
    """Grow schedules a transformation at a time, and start again when all have ended.

    Hardly any transformation pays before the op is vectorized, so a prefix is timed with register tiles added.
    """
    space = search.space
    while True:
        beam = [space.root]
        while growing := [plan for plan in beam if not plan.state.done]:
            longer = [
                space.extended(growing[n % len(growing)]) for n in search.budget.timed_range(_BATCH * width, 0.02)
            ]
            prefixes = list({(plan.schedule, plan.state.pending): plan for plan in longer}.values())
            endings = {plan: min((space.finished(plan) for _ in range(4)), key=space.estimate) for plan in prefixes}
            yield list(endings.values())
            beam = [plan for _, plan in sorted(((search.time_of(endings[p]), p) for p in prefixes), key=lambda t: t[0])]
            del beam[width:]
        yield []


METHODS: dict[str, Method] = {
    GUIDED: evolutionary,
    "evolutionary": evolutionary,
    "beam": partial(beam_search, width=4),
    "greedy": partial(beam_search, width=1),
    "random": random_search,
}
