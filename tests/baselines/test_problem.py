import pytest

from mlir_rl import Program
from mlir_rl.baselines.problem import recognize
from mlir_rl.benchmarks.kernel_list import kernel_list
from mlir_rl.evaluation.standing import standing

M, B = "tensor<4x4xf32>", "tensor<4x4x4xf32>"
MAPS = "indexing_maps = [" + ", ".join(["affine_map<(m, n, k) -> ({})>"] * 3) + "]"


def program(op, operand=M, result=M, start="0.0", before="", after=""):
    return Program.from_text(f"""
    func.func @main(%a: {operand}, %b: {operand}) -> {result} {{
      %start = arith.constant {start} : f32
      %empty = tensor.empty() : {result}
      %c = linalg.fill ins(%start : f32) outs(%empty : {result}) -> {result}
      {before}
      %r = {op} ins({"%x" if before else "%a"}, %b : {operand}, {operand}) outs(%c : {result}) -> {result}
      {after}
      return {"%y" if after else "%r"} : {result}
    }}""")


def test_plain_products_are_recognized():
    assert recognize(program("linalg.matmul")).kind == recognize(program("linalg.batch_matmul", B, B)).kind == "matmul"


@pytest.mark.parametrize(
    "arguments",
    [
        {"op": "linalg.batch_reduce_matmul", "operand": B},
        {"op": "linalg.matmul " + MAPS.format("k, m", "k, n", "m, n")},
        {"op": "linalg.matmul " + MAPS.format("m, k", "n, k", "m, n")},
        {"op": "linalg.batch_matmul " + MAPS.replace("(m, n", "(b, m, n").format("b, m, k", "b, n, k", "b, m, n")}
        | {"operand": B, "result": B},
        {"op": "linalg.matmul", "operand": "tensor<4x4xf16>"},
        {"op": "linalg.matmul", "start": "1.0"},
        {"op": "linalg.matmul", "start": "0xFF800000"},
        {"op": "linalg.matmul", "before": f"%x = tensor.insert_slice %b into %a[0, 0][4, 4][1, 1] : {M} into {M}"},
        {
            "op": "linalg.matmul",
            "after": f"%i = arith.constant 0 : index\n%y = tensor.insert %start into %r[%i, %i] : {M}",
        },
    ],
)
def test_what_only_resembles_a_matmul_is_not_one(arguments):
    assert recognize(program(**arguments)) is None


def test_every_single_operator_of_the_kernel_list_is_recognized():
    kinds = {"matmul": "matmul", "batch": "matmul", "conv": "conv", "depthwise": "depthwise_conv"}
    kinds |= {"pooling": "max_pool", "add": "add", "relu": "relu"}
    for benchmark in kernel_list():
        problem = recognize(benchmark.program)
        assert (problem and problem.kind) == kinds.get(benchmark.name.split("_")[0]), benchmark.name


def test_a_mean_is_against_the_fastest_peer_and_capped():
    found = standing([(10, [900, 800]), (10, [40, 5]), (10, [])])
    assert (found.mean, found.worst) == (pytest.approx(1), 0.5)
    assert standing([(10, [])]) is None
