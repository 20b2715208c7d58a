import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from mlir_rl import MlirRLError
from mlir_rl.importers.isolation import call_isolated

PID = "__import__('os').getpid()"


def evaluate(expression):
    return call_isolated("builtins:eval", expression)


def test_the_process_is_kept_through_errors_and_sees_the_callers_environment(monkeypatch):
    pid = evaluate(PID)
    with pytest.raises(MlirRLError, match="1 / 0: importing it failed: ZeroDivisionError"):
        evaluate("1 / 0")
    monkeypatch.setenv("MLIR_RL_SETTING", "new")
    assert evaluate(f"{PID}, __import__('os').environ['MLIR_RL_SETTING']") == (pid, "new")
    assert pid != os.getpid()


def test_an_importer_that_crashes_is_named_and_replaced():
    with pytest.raises(MlirRLError, match=r"the importer died \(Killed\) last words"):
        evaluate(f"__import__('os').write(2, b'last words'), __import__('os').kill({PID}, 9)")
    assert evaluate("1 + 1") == 2


def test_threads_get_their_own_answers():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(evaluate, map(str, range(100)))) == list(range(100))


def test_an_interrupted_call_leaves_no_answer_behind():
    with pytest.raises(KeyboardInterrupt):
        evaluate(f"__import__('os').kill({os.getpid()}, {signal.SIGINT:d}), __import__('time').sleep(30)")
    assert evaluate("'next'") == "next"


def test_a_forked_child_starts_its_own():
    pid = evaluate(PID)
    if not (child := os.fork()):
        try:
            os._exit(evaluate(PID) == pid)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert evaluate(PID) == pid


def test_a_process_that_has_grown_is_replaced():
    pid = evaluate(f"setattr(__import__('sys'), 'hoard', b'x' * 2**30) or {PID}")
    assert evaluate(PID) != pid


def test_a_busy_importer_ends_with_its_parent():
    kill = "__import__('os').kill(__import__('os').getppid(), 9), __import__('time').sleep(600)"
    script = "from mlir_rl.importers.isolation import call_isolated as call\n"
    script += f"print(call('builtins:eval', {PID!r}), flush=True); call('builtins:eval', {kill!r})"
    pid = int(subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE).stdout)

    def is_running():
        return any(each.pid == pid and each.info["status"] != "zombie" for each in psutil.process_iter(["status"]))

    deadline = time.monotonic() + 60
    while is_running() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not is_running()
