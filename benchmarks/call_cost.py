"""What `torch.compile` adds to a call of each network's kernel, and how much of that is PyTorch's own."""

import argparse
import re
import statistics
import tempfile
from contextlib import ExitStack, closing
from functools import partial

from benchmarks.models import MODELS, load_model
from benchmarks.runtimes import OURS, THROUGH_DYNAMO, TURN_SECONDS, NetworkCase
from mlir_rl.baselines.contender import Contender, least_in_turns
from mlir_rl.cli.output import print_table
from mlir_rl.units import duration

ROUNDS = 10


def compare(name: str) -> dict[str, float]:
    """The systems share a cache, and each takes the first answer."""
    module, inputs = load_model(name)
    expected, turns = module(*inputs).numpy(), {}
    with ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        for system in (OURS, *THROUGH_DYNAMO):
            contender = stack.enter_context(closing(Contender("benchmarks.runtimes", 1)))
            contender.prepare(NetworkCase(system, name, expected, 1, cache))
            turns[system] = partial(contender.time, TURN_SECONDS)
        return {system: times[system] for system, times in least_in_turns(turns, ROUNDS, 1).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="of the networks' names")
    only = parser.parse_args().only
    times = {name: compare(name) for name in MODELS if re.search(only, name)}
    ratios = {name: [each[system] / each[OURS] for system in THROUGH_DYNAMO] for name, each in times.items()}
    means = [statistics.geometric_mean(column) for column in zip(*ratios.values(), strict=True)]
    rows = [(name, duration(times[name][OURS]), *(f"{each:.3f}" for each in row)) for name, row in ratios.items()]
    rows.append(("geometric mean", "", *(f"{each:.3f}" for each in means)))
    print_table(("time over the kernel's", "the kernel", *THROUGH_DYNAMO), rows)


if __name__ == "__main__":
    main()
