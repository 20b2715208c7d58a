"""The progress bar of `optimize`."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from mlir_rl.search.driver import Budget

Report = Callable[[int, float | None], None]
"""Takes how many schedules have been tried, and the best speedup so far if the root has been timed."""


@contextmanager
def progress_bar(title: str, budget: Budget, shown: bool) -> Iterator[Report]:
    def report(count: int, speedup: float | None) -> None:
        bar.set_postfix_str(f"{count} tried" + (f", best {speedup:.2f}x" if speedup else ""), refresh=False)
        share = max((time.monotonic() - budget.started) / (budget.seconds or 1), count / budget.measurements)
        bar.update(min(1.0, share) - bar.n)

    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
    seconds = 0.2 if sys.stderr.isatty() else 5
    with tqdm(desc=title, total=1, bar_format=layout, disable=not shown, mininterval=seconds, miniters=0) as bar:
        yield report
