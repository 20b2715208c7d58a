import gc
import os
import signal

import pytest

from mlir_rl.process import Terminated, environment, seldom_collecting, sigterm_interrupts, uninterrupted


@pytest.mark.parametrize(("stop", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, Terminated)])
def test_a_signal_waits_for_the_outermost_block(stop, raised):
    steps, before = [], signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with pytest.raises(raised), sigterm_interrupts():
        with uninterrupted():
            with uninterrupted():
                signal.raise_signal(stop)
                steps.append("inner")
            steps.append("outer")
        steps.append("after")
    assert steps == ["inner", "outer"]
    assert signal.signal(signal.SIGTERM, before) == signal.SIG_DFL


def test_the_environment_is_put_back(monkeypatch):
    monkeypatch.setenv("WAS_SET", "old")
    with environment({"WAS_SET": "new", "WAS_UNSET": "new"}):
        assert os.environ["WAS_SET"] == os.environ["WAS_UNSET"] == "new"
    assert (os.environ["WAS_SET"], "WAS_UNSET" in os.environ) == ("old", False)


@pytest.mark.parametrize("threshold", [0, 700, 10**6])
def test_the_collector_never_runs_more_often_and_is_put_back(threshold):
    before = gc.get_threshold()
    gc.set_threshold(threshold, 7, 8)
    with seldom_collecting(), seldom_collecting():
        inside = gc.get_threshold()[0]
    after = gc.get_threshold()
    gc.set_threshold(*before)
    assert (inside, after) == (50_000 if threshold == 700 else threshold, (threshold, 7, 8))
