import logging
import signal

import pytest
from hypothesis import settings

from mlir_rl.benchmarks import operators
from mlir_rl.measure.spare import SPARES

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    """Each test has an empty cache, and none touches the user's."""
    monkeypatch.setenv("MLIR_RL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("MLIR_RL_LIMIT_PATIENCE_SECONDS", "0.01")  # no test depends on a time
    monkeypatch.delenv("DISABLE_IMG2COL", raising=False)
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def no_spare_worker():
    yield
    SPARES.release()


@pytest.fixture(autouse=True)
def root_logger():
    """Hydra sets it up for a run, with a stream that closes when the test ends."""
    root = logging.getLogger()
    level, handlers = root.level, set(root.handlers)
    yield
    root.setLevel(level)
    for handler in set(root.handlers) - handlers:
        root.removeHandler(handler)


@pytest.fixture
def matmul_file(tmp_path):
    """A fill (operation_0) and a 24x20 by 20x48 matmul (operation_1)."""
    path = tmp_path / "programs" / "mine.mlir"
    path.parent.mkdir()
    path.write_text(operators.matmul(24, 20, 48).source)
    return path
