"""Chaining the futures of measurements."""

from collections.abc import Callable
from concurrent.futures import Future

from mlir_rl.measure.job import Measurement

Promise = Future[Measurement]


def done(measurement: Measurement) -> Promise:
    future: Promise = Future()
    future.set_result(measurement)
    return future


def then(first: Promise, follow: Callable[[Measurement], Promise]) -> Promise:
    return after(first, lambda finished: follow(finished.result()))


def after(first: Promise, follow: Callable[[Promise], Promise]) -> Promise:
    """The future that `follow` gives once `first` is done."""
    chained: Promise = Future()

    def finish(second: Promise) -> None:
        try:
            chained.set_result(second.result())
        except Exception as error:
            chained.set_exception(error)

    def go_on(first: Promise) -> None:
        try:
            follow(first).add_done_callback(finish)
        except Exception as error:
            chained.set_exception(error)

    first.add_done_callback(go_on)
    return chained
