"""What many tests share: programs with known answers, and random schedules."""

import math
import subprocess
import sys
from concurrent.futures import Future
from pathlib import Path
from random import Random

import numpy as np
import psutil
import pytest
import torch

from mlir_rl.cli.main import main
from mlir_rl.env.actions import menu_of
from mlir_rl.ir.program import Program
from mlir_rl.machine import host
from mlir_rl.registry import DEFAULT_ID, presets
from mlir_rl.schedule.cursor import Cursor
from mlir_rl.schedule.schedule import Plan

FIXTURES = Path(__file__).parent / "fixtures"
FORMATS = FIXTURES / "formats"
POLICY = FORMATS / "policy-v1.pt"
TRAIN = Path(__file__).parents[1] / "train.py"


def _conv(image, weights, **options):
    return torch.conv2d(torch.from_numpy(image), torch.from_numpy(weights), **options).numpy()


def _decayed_sum(x):
    total = np.zeros(len(x), np.float32)
    for column in x.reshape(len(x), -1).T:
        total = total / 2 + column
    return total


def _depthwise(image, weights):
    result = _conv(image.transpose(0, 3, 1, 2), weights.transpose(2, 0, 1)[:, None], groups=image.shape[3])
    return result.transpose(0, 2, 3, 1)


HAZARDS = {
    "boolean_mask": lambda a, b: np.where(a > b, a, 0).sum(1),
    "causal_sum": lambda x: np.tril(x).sum(1),
    "conv_3x3": _conv,
    "decayed_sum": _decayed_sum,
    "depthwise_batch": _depthwise,
    "keepdim_sum": lambda x: x.sum(2, keepdims=True),
    "long_sum": lambda x: x.sum(1, dtype=np.float64),
    "prime_matmul": lambda a, b: a @ b,
    "reverse": lambda x: x[:, ::-1],
    "shared_producer": lambda a, b: a @ b - (a @ b).T,
    "shifted": lambda x: x[:, 3:],
    "softmax": lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True),
    "transcendental": lambda x: np.vectorize(math.erf)(x) + np.tanh(x**3),
    "upsample": lambda x: np.repeat(x, 2, axis=1),
}


def hazard(name):
    return Program.from_file(FIXTURES / "hazards" / f"{name}.mlir")


def menu(threads=1, id_=DEFAULT_ID):
    return menu_of(presets()[id_], threads)


def random_plan(program, seed, threads=1, id_=None):
    """Without an id, seeds take turns at v0 and v1, whose masks allow different schedules."""
    id_ = id_ or f"MlirRL-v{seed % 2}"
    return Cursor(Plan.of(program), menu(threads, id_)).finish_randomly(Random(seed))


def arguments_for(program, seed=0):
    random = np.random.default_rng(seed)
    return [
        (random.standard_normal(buffer.shape) if buffer.is_float else random.integers(1, 9, buffer.shape)).astype(
            buffer.dtype
        )
        for buffer in program.signature.arguments
    ]


def assert_close(got, want, note=""):
    tolerance = 1e-11 if got.dtype == np.float64 else 1e-4
    assert got.shape == np.shape(want), note
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * np.abs(want).max(), err_msg=str(note))


class FakeMeasurer:
    """For tests of logic alone. A subclass gives `measure`."""

    workers = 2

    def __init__(self, *_):
        pass

    def machines(self):
        return [host()]

    def submit(self, job):
        future = Future()
        future.set_result(self.measure(job))
        return future

    def close(self):
        pass


def start_training(matmul_file, *arguments, script=(TRAIN,), **options):
    """On the file's folder, and from the one above it."""
    line = [sys.executable, *script, *arguments, f"benchmarks_folder_path={matmul_file.parent}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(line, cwd=matmul_file.parents[1], text=True, **pipes, **options)


def finished(process):
    try:
        out, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, out, errors)


def command(capsys, *arguments):
    """Run `mlir-rl` in this process, and give what it prints."""
    capsys.readouterr()
    main([str(argument) for argument in arguments])
    return capsys.readouterr().out


def refusal(capsys, *arguments):
    """The one message with which `mlir-rl` exits 2."""
    with pytest.raises(SystemExit) as exit_:
        command(capsys, *arguments)
    message = capsys.readouterr().err
    assert exit_.value.code == 2
    assert "Traceback" not in message
    return message


def workers():
    """This process's children, less the importers, which are kept between calls."""
    return [child for child in psutil.Process().children() if "mlir_rl.importers.isolation" not in child.cmdline()]
