import os
import sqlite3
import time
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import closing, suppress
from dataclasses import replace

import psutil
import pytest
import ray
from ray.cluster_utils import Cluster

import mlir_rl
from mlir_rl import MlirRLError, Schedule
from mlir_rl.benchmarks import operators
from mlir_rl.machine import host
from mlir_rl.measure import ray_pool
from mlir_rl.measure.cache import FILE_NAME
from mlir_rl.measure.cluster import on_this_machine_alone
from mlir_rl.measure.meter import ROOT, Meter, measurer_for
from mlir_rl.process import environment
from mlir_rl.schedule.schedule import Plan
from tests.support import arguments_for, assert_close

pytestmark = pytest.mark.slow

PROGRAMS = [operators.matmul(24, 20, size).program for size in range(40, 48)]
PLANS = [
    Plan.of(program, Schedule.parse(f"operation_1: vectorize(d1=16, d0={rows})"))
    for program in PROGRAMS
    for rows in (2, 3, 4)
]
NODE = {"num_cpus": 1, "object_store_memory": 80 << 20}


@pytest.fixture(scope="module")
def cluster():
    quick_to_notice = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}
    with on_this_machine_alone():
        head = NODE | {"include_dashboard": False, "_system_config": quick_to_notice}
        started = Cluster(initialize_head=True, head_node_args=head)
        yield started
        ray.shutdown()
        started.shutdown()


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def power_off(cluster, node):
    """Ray's own `remove_node` leaves the node's actors answering for a while."""
    for process in psutil.Process(node.all_processes["raylet"][0].process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    cluster.remove_node(node, allow_graceful=False)


def rows(cache_dir):
    with closing(sqlite3.connect(cache_dir / FILE_NAME)) as database:
        return database.execute("SELECT program, schedule, machine, time_ns FROM measurements").fetchall()


def test_a_node_joins_and_is_killed_in_mid_batch(cluster, cache_dir):
    with Meter(make_measurer=measurer_for("ray", cluster.address)) as meter:
        assert meter.workers == 1
        node = cluster.add_node(**NODE)
        until(lambda: meter.workers == 2)
        futures = [meter.submit(plan) for plan in PLANS]
        wait(futures, return_when=FIRST_COMPLETED)
        assert not all(future.done() for future in futures)
        power_off(cluster, node)
        measured = [future.result(120) for future in futures]
        assert meter.workers == 1
    assert {each.status for each in measured} == {"ok"}
    answered = [(p.state.program.hash, str(p.schedule), m.time_ns) for p, m in zip(PLANS, measured, strict=True)]
    assert sorted((program, text, ns) for program, text, _, ns in rows(cache_dir) if text != ROOT) == sorted(answered)


def test_a_mixed_cluster_keeps_root_times_apart_and_outlives_a_kind_of_cpu(cluster, cache_dir, tmp_path, monkeypatch):
    class Disguised(ray_pool.Station):
        """On the second node it has another CPU, and cannot see this run's files."""

        def open(self, store, *setup):
            if "OTHER_CPU" not in os.environ:
                return super().open(store, *setup)
            return replace(super().open(replace(store, folder=store.folder / "not" / "here"), *setup), name="other")

    monkeypatch.setattr(ray_pool, "Station", Disguised)
    with environment({"OTHER_CPU": "1", "MLIR_RL_CACHE_DIR": str(tmp_path / "other")}):
        node = cluster.add_node(**NODE)
    with Meter(make_measurer=measurer_for("ray", cluster.address), spread=True) as meter:
        until(lambda: meter.workers == 2)
        first = [future.result(120) for future in [meter.submit(plan) for plan in PLANS[::3]]]
        assert {each.machine.name for each in first} == {host().name, "other"}
        assert list((tmp_path / "other").rglob("*.zip"))
        monkeypatch.setattr(ray_pool, "_PATIENCE_SECONDS", 1)
        power_off(cluster, node)
        second = [future.result(120) for future in [meter.submit(plan) for plan in PLANS[1::3]]]
        assert {each.machine for each in second} == {host()}
    roots = {(program, machine): ns for program, text, machine, ns in rows(cache_dir) if text == ROOT}
    for program, measurement in zip(PROGRAMS * 2, first + second, strict=True):
        assert (measurement.status, measurement.root_ns) == ("ok", roots[program.hash, measurement.machine.key])


def test_search_runs_on_the_cluster(cluster):
    result = mlir_rl.optimize(PROGRAMS[0], 120, measurements=3, measure="ray", address=cluster.address)
    a, b = arguments_for(PROGRAMS[0])
    assert result.measurements == 3
    assert_close(result.kernel(a, b), a @ b)


@pytest.mark.filterwarnings("ignore:a Ray node is left out")
def test_a_node_with_another_toolchain_measures_nothing(cluster, monkeypatch):
    monkeypatch.setattr(ray_pool, "toolchain", lambda: "mlir 1")
    refused = pytest.raises(MlirRLError, match="this run has mlir 1")
    with Meter(make_measurer=measurer_for("ray", cluster.address)) as meter, refused:
        meter.root(PROGRAMS[0]).result(120)
