import sys

import pytest

from mlir_rl.baselines import benchdnn
from mlir_rl.benchmarks import operators

PASSED = "0:PASSED (7 ms) __REPRO: --matmul 8x8:8x8\ntests:1 passed:1\n"
FAILED = "0:FAILED (errors:3 total:64) (2 ms) __REPRO: --matmul 8x8:8x8\n"
TEMPLATE = "perf,%engine%,%impl%,%DESC%,%-time%,%0time%\n"
HEADER = "perf,engine,impl,desc,min_time,avg_time\n"
ROW = "perf,cpu,jit:avx2,8x8:8x8,0.25,0.5\ntotal perf: min(ms):0.25 avg(ms):0.5\n"


def test_a_case_passes_or_fails():
    assert benchdnn.parse_benchdnn_correctness_check(PASSED) is True
    assert benchdnn.parse_benchdnn_correctness_check(f"{FAILED}= Failed cases summary =\n{FAILED}") is False


@pytest.mark.parametrize("text", ["", PASSED + PASSED.replace("0:", "1:"), "PASSED __REPRO: --matmul"])
def test_anything_but_one_case_is_refused(text):
    with pytest.raises(ValueError, match="expected"):
        benchdnn.parse_benchdnn_correctness_check(text)


@pytest.mark.parametrize(
    "text",
    [
        f"Output template: {TEMPLATE}{ROW}",
        f"Template entries: {TEMPLATE}{HEADER}{ROW}",
        f"Output template: {TEMPLATE}{ROW.replace('8x8:8x8', '1,16,14')}",
        "\ufeff" + (HEADER + ROW).replace("\n", "\r\n"),
    ],
    ids=["3.12", "3.13", "commas in the problem", "saved on Windows"],
)
def test_the_average_time_is_read(text):
    assert benchdnn.parse_benchdnn_perf_stats(text) == {"avg_time": 0.5}


@pytest.mark.parametrize("text", ["", HEADER, ROW, HEADER + "perf,cpu\n", HEADER + ROW.replace("0.5", "fast")])
def test_malformed_times_are_refused(text):
    with pytest.raises(ValueError, match=r"expected|benchdnn's"):
        benchdnn.parse_benchdnn_perf_stats(text)


@pytest.fixture
def program(tmp_path):
    """Stands in for benchdnn, and notes how it was called."""
    path = tmp_path / "bench dnn"
    path.write_text(
        f"#!{sys.executable}\nimport os, sys\n"
        "seen = [*sys.argv[1:], os.environ['ONEDNN_VERBOSE'], os.environ.get('DNNL_USE_CUSTOM_KERNEL')]\n"
        f"open(sys.argv[0] + '.log', 'w').write(repr(seen))\nprint({PASSED + HEADER + ROW!r})\n"
        "sys.exit('--bad' in sys.argv)"
    )
    path.chmod(0o755)
    return path


def test_the_runners_pass_on_the_problem_and_the_environment(program):
    assert benchdnn.check_correctness_benchdnn(program, "conv", "--dir=FWD_I mb1", None, True, 2)
    assert program.with_suffix(".log").read_text() == repr(["--mode=C", "--conv", "--dir=FWD_I", "mb1", "2", "1"])
    earlier = [1.0]
    assert benchdnn.measure_runtime_benchdnn(program, "matmul", "8x8:8x8", output=earlier) == [0.5]
    assert earlier == [1.0, 0.5]


def test_the_runners_refuse_no_shape_and_report_a_failure(program):
    with pytest.raises(ValueError, match="empty"):
        benchdnn.check_correctness_benchdnn(program, "matmul", " ")
    with pytest.raises(RuntimeError, match="exited with 1"):
        benchdnn.measure_runtime_benchdnn(program, "bad", "8x8:8x8")


@pytest.mark.parametrize(
    ("benchmark", "driver", "ending"),
    [
        (operators.matmul(8, 16, 4), "matmul", " 8x16:16x4"),
        (operators.conv("nhwc", 2, 3, 9, 8, 3, 2), "conv", "=nhwc mb2ic3oc8ih9oh4kh3sh2dh0ph0iw9ow4kw3sw2dw0pw0"),
        (operators.pooling("nchw", "max", 1, 4, 8, 2, 2), "pool", " mb1ic4ih8oh4kh2sh2dh0ph0iw8ow4kw2sw2dw0pw0"),
        (operators.relu(5, 6), "eltwise", " 5x6"),
        (operators.add(5, 6), "binary", " 5x6:5x6"),
    ],
)
def test_a_problem_is_derived_from_a_program(benchmark, driver, ending):
    derived = benchdnn.derive_benchdnn_problem(benchmark.program)
    assert derived[0] == driver
    assert derived[1].endswith(ending)


@pytest.mark.parametrize("benchmark", [operators.matmul(8, 8, 8, "f64"), operators.softmax(4, 4)])
def test_a_program_that_is_no_single_f32_call_has_no_problem(benchmark):
    assert benchdnn.derive_benchdnn_problem(benchmark.program) is None
