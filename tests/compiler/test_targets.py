"""Exports for other CPUs, run with an inaccessible page against each buffer. aarch64 code runs under qemu-user."""

import json
import re
import shutil
import subprocess
from random import Random

import numpy as np
import pytest
import torch
from torch import nn

from mlir_rl import Program, from_torch
from mlir_rl.benchmarks import layers, operators
from mlir_rl.compiler.export import export
from mlir_rl.machine import TARGETS, Target
from mlir_rl.runtime.isa import lacking, needed
from mlir_rl.schedule.cursor import Cursor
from mlir_rl.schedule.schedule import Plan, Schedule
from tests.compiler.test_random_schedules import PROGRAMS
from tests.support import HAZARDS, arguments_for, assert_close, command, hazard, menu, refusal

pytestmark = pytest.mark.slow

_GUARDED = """
#include <sys/mman.h>
#include <unistd.h>
#include "kernel.h"

static void *guarded(size_t bytes, int at_end) {
  size_t page = sysconf(_SC_PAGESIZE), inside = (bytes + page - 1) / page * page;
  char *start = (char *)mmap(0, inside + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + page;
  mprotect(start, inside, PROT_READ | PROT_WRITE);
  return at_end ? start + inside - bytes : start;
}

int main(void) {
  const size_t sizes[] = {SIZES};
  const int count = sizeof sizes / sizeof *sizes;
  for (int at_end = 0; at_end < 2; at_end++) {
    void *b[count];
    for (int n = 0; n < count; n++) b[n] = guarded(sizes[n], at_end);
    for (int n = 0; n < INPUTS; n++) if (!fread(b[n], sizes[n], 1, stdin)) return 1;
    CALL;
    for (int n = INPUTS; n < count - 1; n++) fwrite(b[n], sizes[n], 1, stdout);
  }
}
"""


def tools_for(target):
    """The compiler, and what runs its program."""
    if target != "aarch64":
        if missing := lacking(needed(target)):
            pytest.skip(f"this CPU lacks {missing}")
        return "cc", []
    if not all(map(shutil.which, ("aarch64-linux-gnu-gcc", "qemu-aarch64"))):
        pytest.skip("it needs Debian's qemu-user and gcc-aarch64-linux-gnu")
    return "aarch64-linux-gnu-gcc", ["qemu-aarch64"]


def run_exported(folder, target, program, inputs):
    """The result with each buffer at the start of its pages, and with each at their end."""
    compiler, runner = tools_for(target)
    (result,), name = (
        program.signature.results,
        re.search(r"void (\w+)_mlir_rl_kernel", (folder / "kernel.h").read_text())[1],
    )
    sizes = [*(str(each.bytes) for each in (*program.signature.inputs, result)), f"{name.upper()}_WORKSPACE_BYTES"]
    call = f"{name}({', '.join(f'b[{n}]' for n in range(len(sizes)))})"
    (folder / "main.c").write_text(_GUARDED)
    macros = [f"-DSIZES={','.join(sizes)}", f"-DINPUTS={len(inputs)}", f"-DCALL={call}"]
    subprocess.run([compiler, "-static", *macros, "main.c", "kernel.o", "-lm"], cwd=folder, check=True)
    given = 2 * b"".join(each.tobytes() for each in inputs)
    output = subprocess.run([*runner, folder / "a.out"], input=given, capture_output=True, check=True).stdout
    return np.frombuffer(output, result.dtype).reshape(2, *result.shape)


@pytest.mark.parametrize("name", [*HAZARDS, *PROGRAMS])
def test_random_schedules_on_aarch64(name, tmp_path):
    text, answer = PROGRAMS.get(name, (None, HAZARDS.get(name)))
    program = Program.from_text(text) if text else hazard(name)
    arguments = arguments_for(program)
    for seed in range(4):
        plan = Cursor(Plan.of(program), menu()).finish_randomly(Random(seed)) if seed else Plan.of(program)
        export(plan, Target(TARGETS["aarch64"]), tmp_path)
        for got in run_exported(tmp_path, "aarch64", program, arguments):
            assert_close(got, answer(*arguments), plan.schedule)


@pytest.mark.parametrize("target", TARGETS)
def test_the_command_exports_a_network_with_the_policys_answer(target, tmp_path, capsys):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 10, 3), nn.GELU(), nn.MaxPool2d(2), nn.Conv2d(10, 18, 3), nn.Flatten(), nn.Linear(162, 7)]
    model, image = nn.Sequential(*layers), torch.randn(1, 3, 13, 13)
    (program := from_torch(model, (image,))).save(file := tmp_path / "net.mlir")
    printed = json.loads(command(capsys, "optimize", file, "--target", target.upper(), "--out", tmp_path, "--json"))
    assert "vectorize" in printed["schedule"] and "time_ns" not in printed
    weights = [program.load_weights()[each.name] for each in program.signature.weights]
    for got in run_exported(tmp_path, target, program, [image.numpy(), *weights]):
        assert_close(got, model(image).detach().numpy())
    if target != "aarch64":
        assert ("%zmm" in subprocess.check_output(["objdump", "-d", tmp_path / "kernel.o"], text=True)) == (
            "4" in target[-1]
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_on_aarch64(dtype, tmp_path, capsys):
    def layer(x, y):
        return (x @ y).tanh().double().mul(3).to(dtype)

    x, y = torch.randn(5, 11).to(dtype), torch.randn(11, 9).to(dtype)
    (program := from_torch(layer, (x, y))).save(file := tmp_path / "half.mlir")
    command(capsys, "optimize", file, "--target", "aarch64", "--out", tmp_path)
    for got in run_exported(tmp_path, "aarch64", program, program.load_example().arguments):
        np.testing.assert_allclose(got.astype(np.float32), layer(x, y).float(), atol=0.04)


def test_a_target_needs_a_folder(matmul_file, capsys):
    assert "--out" in refusal(capsys, "optimize", matmul_file, "--target", "aarch64")


@pytest.mark.parametrize("target", TARGETS)
def test_an_unrolled_window_leaves_its_accumulators_in_registers(target, tmp_path):
    program, machine = operators.conv(layers.NHWC, 1, 8, 30, 64, 5, 1).program, TARGETS[target]
    width = machine.vector_registers // 8 * machine.vector_bytes // 4
    schedule = Schedule.parse(f"v1; operation_1: fuse(operation_0) unroll(d5=5) vectorize(d3={width}, d2=6)")
    export(Plan.of(program, schedule), Target(machine), tmp_path)
    if target != "aarch64":
        assembly = subprocess.check_output(["objdump", "-d", tmp_path / "kernel.o"], text=True)
        assert not re.search(r"%[yz]mm\d+,\S*\(%r[sb]p\)", assembly)
    image, weights = inputs = arguments_for(program)
    windows = np.lib.stride_tricks.sliding_window_view(image, (5, 5), (1, 2))
    for got in run_exported(tmp_path, target, program, inputs):
        assert_close(got, np.einsum("nhwcij,ijcf->nhwf", windows, weights))
