from contextlib import closing
from dataclasses import replace

import pytest

from mlir_rl.baselines.contender import Case, Contender, ContenderError
from mlir_rl.baselines.problem import recognize
from mlir_rl.benchmarks import operators
from tests.support import arguments_for


def test_a_contender_is_timed_only_with_the_right_answer():
    benchmark = operators.matmul(8, 16, 4)
    a, b = arguments_for(benchmark.program)
    case = Case(benchmark.source, recognize(benchmark.program), [a, b], a @ b, threads=1)
    with closing(Contender("mlir_rl.baselines.ours", threads=1)) as contender:
        with pytest.raises(ContenderError, match="Not equal"):
            contender.prepare(replace(case, expected=a @ b + 1))
        contender.prepare(case)
        assert list(contender.time(0.01)) == ["mlir-rl"]
