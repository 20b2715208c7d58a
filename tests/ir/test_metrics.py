from mlir import ir

from mlir_rl.benchmarks import operators
from mlir_rl.ir.metrics import count_number_of_operations, get_diff_operation_count


def test_nested_ops_are_counted():
    with ir.Context():
        counts = count_number_of_operations(ir.Module.parse(operators.matmul(2, 3, 4).source))
    assert (counts["linalg.matmul"], counts["arith.mulf"], counts["linalg.yield"]) == (1, 1, 2)


def test_the_diff_lists_every_name_in_order():
    diff = get_diff_operation_count([("c", 2), ("a", 1), ("d", 1)], [("b", 3), ("a", 1), ("d", 4)])
    assert diff == (("a", 1, "="), ("b", 3, "+3"), ("c", 0, "-2"), ("d", 4, "+3"))
