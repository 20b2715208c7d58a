"""Joining a Ray cluster, or starting one that stays on this machine."""

import atexit
import logging
import os
import shutil
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ray
from ray._private import ray_constants

from mlir_rl.errors import MlirRLError
from mlir_rl.machine import core_count
from mlir_rl.process import environment, keeping_sigterm

_OBJECT_STORE_BYTES = 200 << 20
"""Only programs' texts pass through it. Ray would set aside 30% of the memory."""


def connect(address: str | None) -> None:
    """The connection lasts as long as the process. One that the caller has made is used as it is."""
    if ray.is_initialized():
        return
    address = address or os.environ.get("RAY_ADDRESS")
    with keeping_sigterm():
        try:
            if address:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            else:
                _start()
        except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            what = f"join the Ray cluster at {address}" if address else "start Ray"
            raise MlirRLError(f"cannot {what}: {error}") from None


@contextmanager
def on_this_machine_alone() -> Iterator[None]:
    """Nodes that start in this block listen on loopback, and contact nothing."""
    home = Path(tempfile.mkdtemp(prefix="mlir-rl-ray-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    # Without this file Ray asks the clouds' metadata addresses where it runs, even with its usage reports off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    variables = {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase(), "RAY_USAGE_STATS_ENABLED": "0"}
    # Despite its name, this setting is what makes Ray keep to loopback, on Linux too. It is read on import.
    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        with environment(variables | {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}):
            yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


def _start() -> None:
    with on_this_machine_alone():
        ray.init(
            "local",
            num_cpus=core_count(),
            num_gpus=0,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
