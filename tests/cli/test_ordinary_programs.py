"""Programs of unusual types, or with nothing to schedule, through the environment and every command."""

import json

import gymnasium as gym
import ml_dtypes
import numpy as np
import pytest

import mlir_rl
from mlir_rl import Program
from mlir_rl.tuning.peak import Peak
from tests.support import command

BF16, U8, I8, F32 = (f"tensor<8x8x{element}>" for element in ("bf16", "ui8", "i8", "f32"))
SMALL = np.arange(64).reshape(8, 8) % 5
CASES = {
    "bf16": (
        f"""func.func @main(%a: {BF16}, %b: {BF16}, %c: {BF16}) -> {BF16} {{
          %r = linalg.matmul ins(%a, %b : {BF16}, {BF16}) outs(%c : {BF16}) -> {BF16}
          return %r : {BF16} }}""",
        [SMALL.astype(ml_dtypes.bfloat16)] * 3,
        SMALL @ SMALL + SMALL,
    ),
    "unsigned": (
        f"""func.func @main(%a: {U8}) -> {U8} {{
          %x = tensor.bitcast %a : {U8} to {I8}
          %e = tensor.empty() : {I8}
          %s = linalg.add ins(%x, %x : {I8}, {I8}) outs(%e : {I8}) -> {I8}
          %r = tensor.bitcast %s : {I8} to {U8}
          return %r : {U8} }}""",
        [(SMALL + 100).astype(np.uint8)],
        2 * SMALL + 200,
    ),
    "no_linalg": (
        f"""func.func @main(%a: {F32}) -> tensor<2x8xf32> {{
          %r = tensor.extract_slice %a[1, 0][2, 8][1, 1] : {F32} to tensor<2x8xf32>
          return %r : tensor<2x8xf32> }}""",
        [SMALL.astype(np.float32)],
        SMALL[1:3],
    ),
    "unschedulable": (
        f"""func.func @main(%a: {F32}) -> {F32} {{
          %e = tensor.empty() : {F32}
          %r = linalg.map outs(%e : {F32}) (%unused: f32) {{
            %i = linalg.index 0 : index
            %v = tensor.extract %a[%i, %i] : {F32}
            linalg.yield %v : f32
          }}
          return %r : {F32} }}""",
        [SMALL.astype(np.float32)],
        np.diag(SMALL)[:, None].repeat(8, 1),
    ),
}
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", CASES)]


def test_an_episode_and_a_search_end_well(name):
    text, arguments, right = CASES[name]
    program = Program.from_text(text)
    with gym.make("mlir_rl:MlirRL-v1", files=[program]) as env:
        env.reset(seed=0)
        env.action_space.seed(0)
        ended = False
        while not ended:
            _, _, ended, _, info = env.step(env.action_space.sample(env.unwrapped.action_masks().astype(np.int8)))
    assert info["status"] == "ok", info["detail"]
    for budget in (0, 60):
        kernel = mlir_rl.optimize(program, budget, measurements=1, progress=False).kernel
        np.testing.assert_array_equal(kernel(*arguments).astype(float), right)


def test_every_command_takes_it(name, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("mlir_rl.evaluation.evaluate.measure_peak", lambda *_: Peak(1, 1))
    (file := tmp_path / f"{name}.mlir").write_text(CASES[name][0])
    assert "operation_0" in command(capsys, "inspect", file)
    assert "status: ok" in command(capsys, "run", file)
    evaluation = json.loads(command(capsys, "evaluate", "--files", file, "--json", "--out", tmp_path / "out.json"))
    (row,) = evaluation["benchmarks"]
    assert (row["status"], bool(row["calls"])) == ("ok", name == "bf16")
    assert "report.html" in command(capsys, "report", tmp_path / "out.json")
