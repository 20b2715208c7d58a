import os
import subprocess
import sys
import threading

import pytest

from mlir_rl import cpus
from mlir_rl.machine import core_count, machine_of, usable_cores
from mlir_rl.measure import leases

CPU = "sys/devices/system/cpu/cpu"
V1 = "37 36 0:33 {root} /sys/fs/cgroup/cpu,cpuacct rw shared:1 - cgroup cgroup rw,cpu,cpuacct"
V2 = "46 36 0:42 {root} /sys/fs/my\\040cgroup rw - cgroup2 cgroup2 rw"
CPUSET = "39 36 0:35 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset"


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Lays out a machine from the CPUs that are allowed, and the text of its files."""

    def forget():
        for function in (cpus.core_of, cpus.kind_of, cpus._cpuinfos):
            function.cache_clear()

    def lay_out(allowed, files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(cpus, "SYSTEM", tmp_path)
        monkeypatch.setattr(cpus, "allowed_cpus", lambda: set(allowed))
        monkeypatch.setattr(leases, "_SHARED_MEMORY", tmp_path)
        forget()

    yield lay_out
    forget()


def siblings(*cores):
    return {f"{CPU}{cpu}/topology/thread_siblings_list": text for text in cores for cpu in cpus._cpu_list(text)}


def v1(path, quota):
    folder = f"sys/fs/cgroup/cpu,cpuacct/{path}"
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 50000}


def v2(path, quota):
    return {f"sys/fs/my cgroup/{path}/cpu.max": f"{quota} 100000"}


@pytest.mark.parametrize(
    ("cores", "allowed", "usable"),
    [(["0-1", "2-3"], range(4), [0, 2]), (["0,2", "1,3"], range(4), [0, 1]), (["0,2", "1,3"], [1, 2, 3], [1, 2])],
)
def test_sibling_hyperthreads_are_one_core(system, cores, allowed, usable):
    system(allowed, siblings(*cores))
    assert (usable_cores(), core_count()) == (usable, 2)


@pytest.mark.parametrize(
    ("mount", "root", "own", "files", "count"),
    [
        (V2, "/", "0::/", v2(".", 200000), 2),
        (V2, "/", "0::/", v2(".", "max"), 64),
        (V2, "/", "0::/", v2(".", 50000), 1),
        (V2, "/", "0::/a/b:c", v2("a", 350000) | v2("a/b:c", 800000) | v2("other", 100000), 3),
        (V2, "/", "0::/../outside", v2(".", 400000), 4),
        (V1, "/", "3:cpuset:/\n2:cpu,cpuacct:/a/b\n0::/", v1(".", -1) | v1("a", 250000) | v1("a/b", -1), 5),
        (V1, "/docker/x", "2:cpu,cpuacct:/docker/x/job", v1(".", 500000) | v1("job", 300000), 6),
        (V1, "/", "2:cpu,cpuacct:/", v1(".", 50000 * 100), 64),
    ],
)
def test_the_tightest_quota_counts(system, mount, root, own, files, count):
    system(range(64), files | {"proc/self/cgroup": own, "proc/self/mountinfo": f"{CPUSET}\n{mount.format(root=root)}"})
    assert core_count() == count


@pytest.mark.parametrize(
    "files",
    [
        {"sys/devices/cpu_atom/cpus": "0-1"},
        {f"{CPU}{cpu}/cpu_capacity": capacity for cpu, capacity in enumerate([446, 446, 1005, 1024])},
        {f"{CPU}{cpu}/cache/index3/{k}": v for cpu in (0, 1) for k, v in {"level": 3, "size": "8192K"}.items()},
    ],
    ids=["intel", "arm", "smaller-cache"],
)
def test_slower_cores_are_left_out_and_have_a_key_of_their_own(system, files):
    system(range(4), files)
    assert usable_cores() == [2, 3]
    assert machine_of(0).key == machine_of(1).key != machine_of(2).key == machine_of(3).key
    system([0, 1], {})
    assert usable_cores() == [0, 1]


@pytest.mark.parametrize(
    "files",
    [siblings("0,8"), v2(".", 100000) | {"proc/self/cgroup": "0::/", "proc/self/mountinfo": V2.format(root="/")}],
    ids=["siblings", "quota"],
)
def test_a_lease_waits_for_a_sibling_and_for_its_share_of_the_quota(system, monkeypatch, files):
    system(range(16), files)
    monkeypatch.setattr(leases, "pin", lambda _: None)
    events, waiting = [], threading.Event()
    monkeypatch.setattr(leases.time, "sleep", lambda _: waiting.set())

    def second():
        with leases.leased([8] if len(files) == 2 else [8, 9], 2) as count:
            events.append(count)

    with leases.leased([0] if len(files) == 2 else [0, 1], 1):
        (thread := threading.Thread(target=second)).start()
        assert waiting.wait(60)
        events.append("first")
    thread.join()
    assert events == ["first", 1]


def test_a_lease_takes_the_core_that_linux_chose_then_the_idlest(system, monkeypatch):
    system(range(4), {})
    monkeypatch.setattr(leases, "pin", (pinned := []).append)
    monkeypatch.setattr(leases.psutil.Process, "cpu_num", lambda _: 2)
    monkeypatch.setattr(leases.psutil, "cpu_percent", lambda percpu: [100, 3, 50, 100])
    with leases.leased(range(4), 2):
        assert pinned == [[2, 1]]


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two CPUs")
def test_openmp_binding_hides_no_core():
    script = "import os, torch, mlir_rl.machine as m; print(len(os.sched_getaffinity(0)), m.usable_cores())"
    bound = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | {"OMP_PROC_BIND": "true"}, text=True
    )
    assert bound.strip().partition(" ")[2] == str(usable_cores())


SPREAD = """
import os, numpy, psutil, mlir_rl
from mlir_rl.measure.leases import spread_threads
program = mlir_rl.from_einsum("ik,kj->ij", {"i": 64, "k": 64, "j": 64})
kernel = mlir_rl.compile(program, "operation_1: parallelize(d0=8)", threads=2)
kernel(*[numpy.ones((64, 64), "float32")] * 2)
spread_threads()
print([len(os.sched_getaffinity(each.id)) for each in psutil.Process().threads()])
print(len({min(os.sched_getaffinity(each.id)) for each in psutil.Process().threads()}))
"""


@pytest.mark.skipif(len(cpus.allowed_cpus()) < 2, reason="it needs two cores")
def test_the_threads_of_a_timed_kernel_get_a_core_each():
    environment = leases.child_environment() | {"OPENBLAS_NUM_THREADS": "1"}
    output = subprocess.check_output([sys.executable, "-c", SPREAD], env=environment, text=True)
    assert output.splitlines() == ["[1, 1]", "2"]
