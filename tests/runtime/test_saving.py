import json
import platform
import subprocess
import sys
import zipfile
from random import Random

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import mlir_rl
from mlir_rl import MlirRLError, Program
from mlir_rl.ir.builder import Builder
from mlir_rl.runtime import isa, paging
from tests.support import FORMATS, assert_close

SAMPLE = FORMATS / "kernel-v1.zip"
"""It computes `x @ arange(32).reshape(4, 8)` for a 3x4 `x`, with that weight packed, on any x86-64-v2 CPU."""
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the sample is x86-64 code")
ALONE = """
import sys, numpy as np, mlir_rl
np.save(sys.argv[2], mlir_rl.load(sys.argv[1])(np.load(sys.argv[2])))
assert not {"torch", "mlir"} & sys.modules.keys()
"""


def described_anew(folder, **changes):
    with zipfile.ZipFile(SAMPLE) as old, zipfile.ZipFile(folder / "changed", "w") as new:
        for name in old.namelist():
            data = old.read(name)
            new.writestr(name, json.dumps(json.loads(data) | changes) if name == "kernel.json" else data)
    return folder / "changed"


def test_a_network_on_two_threads_runs_without_torch_mlir_or_any_program_on_the_path(tmp_path):
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 80)).eval(), torch.randn(256, 64)
    program = mlir_rl.from_torch(module, x)
    *_, last = (tag for tag, op in program.operations.items() if op.family == "matmul")
    kernel = mlir_rl.compile(program, f"{last}: pack(1) parallelize(d0=128) vectorize(d1=16, d0=4)", threads=2)
    kernel.save(tmp_path / "kernel")
    np.save(tmp_path / "x.npy", x.numpy())
    subprocess.run([sys.executable, "-c", ALONE, tmp_path / "kernel", tmp_path / "x.npy"], check=True, env={"PATH": ""})
    assert_close(np.load(tmp_path / "x.npy"), module(x).detach().numpy())
    loaded = mlir_rl.load(str(tmp_path / "kernel"))
    assert (loaded.schedule, loaded.threads, loaded.signature) == (str(kernel.schedule), 2, program.signature)
    assert torch.equal(loaded(x), kernel(x))


def test_a_loaded_kernel_reports_faults_and_saves_over_its_own_file(tmp_path):
    build, path, numbers = Builder("i32"), tmp_path / "kernel", np.arange(1, 6, dtype=np.int32)
    text = build.text(build.map([build.argument(5), build.argument(5)], "arith.divsi %a, %b"))
    mlir_rl.compile(Program.from_text(text)).save(path)
    mlir_rl.load(path).save(path)
    kernel = mlir_rl.load(path)
    np.testing.assert_array_equal(kernel(7 * numbers, numbers + 1), 7 * numbers // (numbers + 1))
    with pytest.raises(ZeroDivisionError, match="kernel: "):
        kernel(numbers, numbers - 1)


@pytest.mark.parametrize("least_bytes_in_a_file", [0, 1 << 30])
def test_bfloat16_weights_are_kept(tmp_path, monkeypatch, least_bytes_in_a_file):
    monkeypatch.setattr(paging, "LEAST_BYTES", least_bytes_in_a_file)
    module, x = nn.Linear(8, 8).bfloat16(), torch.ones(2, 8).bfloat16()
    mlir_rl.compile(mlir_rl.from_torch(module, x)).save(tmp_path / "kernel")
    got = mlir_rl.load(tmp_path / "kernel")(np.ones((2, 8), ml_dtypes.bfloat16))
    np.testing.assert_allclose(got.astype(np.float32), module(x).detach().float().numpy(), atol=0.02)


@on_x86
def test_a_kernel_in_format_1_runs_and_no_damage_to_it_changes_its_answer(tmp_path):
    x, random, refused = np.arange(12, dtype=np.float32).reshape(3, 4), Random(0), 0
    want, data = x @ np.arange(32).reshape(4, 8), SAMPLE.read_bytes()
    np.testing.assert_array_equal(mlir_rl.load(SAMPLE)(x), want)
    for place in (*random.sample(range(len(data)), 100), *range(len(data) - 300, len(data))):
        flipped = data[:place] + bytes([data[place] ^ 1 << random.randrange(8)]) + data[place + 1 :]
        (tmp_path / "bad").write_bytes(flipped if place % 8 else data[:place])
        try:
            np.testing.assert_array_equal(mlir_rl.load(tmp_path / "bad")(x), want)
        except MlirRLError as error:
            refused += str(error).startswith(f"{tmp_path / 'bad'}: it is ")
    assert refused > 200


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format": 2}, "in format 2.*upgrade"),
        ({"instructions": [platform.machine(), "avx9000"]}, r"this CPU lacks \(avx9000\)"),
        ({"instructions": ["vax"]}, r"this CPU lacks \(vax\)"),
        ({"format": "one"}, "damaged"),
    ],
)
def test_a_kernel_that_cannot_run_here_is_refused(tmp_path, changes, cause):
    with pytest.raises(MlirRLError, match=f"changed: .*{cause}"):
        mlir_rl.load(described_anew(tmp_path, **changes))


def test_a_missing_file_and_a_missing_folder_are_named(tmp_path):
    with pytest.raises(MlirRLError, match="none: No such file"):
        mlir_rl.load(tmp_path / "none")
    with pytest.raises(MlirRLError, match="kernel: cannot write it"):
        mlir_rl.compile(mlir_rl.from_einsum("i->i", {"i": 2})).save(tmp_path / "none" / "kernel")


@on_x86
def test_native_code_needs_its_vector_instructions_and_nothing_of_one_maker():
    needed = set(isa.needed(isa.NATIVE))
    assert set(isa.needed("x86-64-v2")) <= needed
    assert not needed & {"sse4a", "clzero", "rdpru", "mwaitx", "sgx", "rtm", "sha", "xsavec"}
