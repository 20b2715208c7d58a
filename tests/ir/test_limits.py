import os
import threading

import pytest

from mlir_rl import MlirRLError, Program
from mlir_rl.benchmarks import operators
from mlir_rl.ir.builder import Builder
from mlir_rl.limits import Limits
from tests.support import refusal

MATMUL = operators.matmul(24, 20, 48).source
VECTOR = "tensor<4xf32>"


def negation(name="f0", before="", index="d0"):
    return f"""
func.func private @{name}(%a: {VECTOR}) -> {VECTOR} {{
  {before}
  %r = linalg.generic {{indexing_maps = [affine_map<(d0) -> ({index})>, affine_map<(d0) -> (d0)>],
      iterator_types = ["parallel"]}} ins(%a : {VECTOR}) outs(%a : {VECTOR}) {{
  ^bb0(%x: f32, %y: f32):
    %n = arith.negf %x : f32
    linalg.yield %n : f32
  }} -> {VECTOR}
  return %r : {VECTOR}
}}"""


def doubling_calls(levels):
    call = f"({VECTOR}) -> {VECTOR}"
    return negation() + "".join(
        f"\nfunc.func private @f{n + 1}(%a: {VECTOR}) -> {VECTOR} {{\n%b = call @f{n}(%a) : {call}\n"
        f"%c = call @f{n}(%b) : {call}\nreturn %c : {VECTOR}\n}}"
        for n in range(levels)
    )


def aliases(count, uses):
    lines = ["#a0 = [1]", *(f"#a{n + 1} = [{', '.join([f'#a{n}'] * uses)}]" for n in range(count))]
    return "\n".join(lines) + negation(before=f"%c = arith.constant {{note = #a{count}}} 1 : i32")


def many_loops(count):
    build = Builder()
    return build.text(build.map([build.argument(*[1] * count)], "arith.negf %a"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        pytest.param(lambda: doubling_calls(60), "calls inlined, it has more ops", id="calls"),
        pytest.param(lambda: "%a = arith.constant 1 : i32\n" * 200_001, "more ops than the limit of 200,000", id="ops"),
        pytest.param(lambda: many_loops(65), "more loops than the limit of 64", id="loops"),
        pytest.param(lambda: "[" * 100_000, "brackets nest deeper", id="brackets"),
        pytest.param(lambda: negation(index="- " * 100_000 + "d0"), "more operators", id="signs"),
        pytest.param(lambda: negation(index="d0" + " floordiv 2 mod 7" * 50_000), "more operators", id="divisions"),
        pytest.param(lambda: aliases(100_000, 1), "aliases nest deeper", id="deep-aliases"),
        pytest.param(lambda: aliases(60, 2), "stands for over 1 MiB", id="doubling-aliases"),
    ],
)
def test_a_program_past_a_limit_is_refused(text, cause):
    with pytest.raises(MlirRLError, match=f"^mine: .*{cause}"):
        Program.from_text(text(), name="mine")


def test_a_program_within_the_limits_is_read():
    texts = (doubling_calls(5), many_loops(64), aliases(5, 2), negation(index="- " * 200 + "d0"))
    assert [len(Program.from_text(text).operations) for text in texts] == [32, 1, 1, 1]


@pytest.mark.parametrize(("name", "low"), [("FILE_GIB", "1e-7"), ("OPS", "3"), ("LOOPS", " 2 "), ("NESTING", "1")])
def test_a_limit_is_set_by_the_variable_that_its_message_names(matmul_file, monkeypatch, capsys, name, low):
    monkeypatch.setenv(f"MLIR_RL_LIMIT_{name}", low)
    message = refusal(capsys, "inspect", matmul_file)
    assert f"MLIR_RL_LIMIT_{name}" in message
    assert str(matmul_file) in message
    monkeypatch.setenv(f"MLIR_RL_LIMIT_{name}", "1e3")
    assert Program.from_file(matmul_file).family == "matmul"


@pytest.mark.parametrize("value", ["many", "0", "-1", "nan", "inf"])
def test_a_limit_that_is_no_positive_number_is_refused(monkeypatch, value):
    monkeypatch.setenv("MLIR_RL_LIMIT_OPS", value)
    with pytest.raises(MlirRLError, match="MLIR_RL_LIMIT_OPS must be a number"):
        Limits.in_force()


def test_a_pipe_is_held_to_the_file_limit_too(tmp_path, monkeypatch):
    os.mkfifo(pipe := tmp_path / "pipe.mlir")
    threading.Thread(target=pipe.write_text, args=(MATMUL,)).start()
    monkeypatch.setenv("MLIR_RL_LIMIT_FILE_GIB", "1e-7")
    with pytest.raises(MlirRLError, match=r"pipe\.mlir: the file is larger"):
        Program.from_file(pipe)


@pytest.mark.parametrize(
    ("declaration", "call", "cause"),
    [
        ("func.func private @getpid()", "func.call @getpid() : () -> ()", "@getpid is refused"),
        ("llvm.func @getpid()", "llvm.call @getpid() : () -> ()", "@getpid is refused"),
        (
            "llvm.func @getpid()",
            "%p = llvm.mlir.addressof @getpid : !llvm.ptr\nllvm.call %p() : !llvm.ptr, () -> ()",
            "is refused",
        ),
        ("func.func private @g() {\ncall @g() : () -> ()\nreturn\n}", "func.call @g() : () -> ()", "@g is recursive"),
    ],
)
def test_a_call_that_cannot_be_inlined_is_refused(declaration, call, cause):
    with pytest.raises(MlirRLError, match=cause):
        Program.from_text(declaration + negation(before=call))
