import json
import pickle
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import mlir_rl
from mlir_rl import MlirRLError, Program
from mlir_rl.importers.stablehlo import MLIRParser, individual_split, linear_split, parse_and_split_mlir
from tests.support import FORMATS, assert_close, command, random_plan, refusal

ADD = "func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {\n%y = OP\nreturn %y : tensor<4xf32>\n}"


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jax")
    subprocess.run([sys.executable, Path(__file__).with_name("jax_cases.py"), folder, "networks"], check=True)
    for name, (text, _, _) in pickle.loads((folder / "networks.pickle").read_bytes()).items():
        (folder / f"{name}.mlir").write_text(text)
    return folder


def arrays(folder, name):
    return pickle.loads((folder / "networks.pickle").read_bytes())[name][1:]


def results_of(program, arguments, schedule=None):
    results = mlir_rl.compile(program, schedule)(*arguments)
    return results if isinstance(results, tuple) else (results,)


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_results_match_jax(cases, name):
    program = mlir_rl.from_stablehlo((cases / f"{name}.mlir").read_text())
    arguments, wanted = arrays(cases, name)
    for schedule in (None, random_plan(program, 0).schedule):
        for got, want in zip(results_of(program, arguments, schedule), wanted, strict=True):
            assert_close(got, want, schedule)


def test_the_parser_counts_ops_with_calls_expanded_or_not(cases):
    parser = MLIRParser(mlir_path=cases / "mlp.mlir")
    assert (parser.call_graph, [each.name for each in parser.private_functions]) == (
        {"main": ["relu"], "relu": []},
        ["relu"],
    )
    assert (parser.op_counts()["func.call"], parser.op_counts()["stablehlo.dot_general"]) == (1, 2)
    expanded = parser.op_counts(expand_calls=True)
    assert expanded["stablehlo.maximum"] == parser.op_counts().get("stablehlo.maximum", 0) + 1
    assert "func.call" not in expanded
    by_types = MLIRParser(parser.mlir_string, input_sensitive=True).op_counts()
    assert by_types["stablehlo.dot_general(tensor<5x12xf32>, tensor<12x20xf32>)"] == 1


@pytest.mark.parametrize("options", [{"block_lim": 3}, {"separator": "dot"}])
def test_chained_blocks_give_the_whole_answer(cases, tmp_path, options):
    modules = parse_and_split_mlir(cases / "mlp.mlir", tmp_path, **options)
    arguments, wanted = arrays(cases, "mlp")
    values, answers = {f"arg{number}": argument for number, argument in enumerate(arguments)}, {}
    for module in modules:
        outputs = results_of(mlir_rl.from_stablehlo(module.mlir_string), [values[name] for name in module.input_values])
        values.update(zip(module.output_values, outputs, strict=True))
        answers |= {place: values[name] for name, places in module.returns.items() for place in places}
    assert len(modules) > 3
    for place, want in enumerate(wanted):
        assert_close(answers[place], want)


def test_blocks_of_one_op_are_programs(cases, tmp_path):
    modules = parse_and_split_mlir(cases / "mlp.mlir", tmp_path, individual_split)
    assert {module.op_count for module in modules} == {1}
    assert sum(mlir_rl.from_stablehlo(module.mlir_string).family == "matmul" for module in modules) == 2


def test_a_sharded_program_becomes_benchmarks_and_metadata(capsys, cases, tmp_path):
    command(capsys, "split", cases / "sharded.mlir", "--out", tmp_path / "blocks")
    stored = json.loads((tmp_path / "blocks" / "stablehlo" / "mini_module_1.json").read_text())
    released = json.loads((FORMATS / "stablehlo-block-v1.json").read_text())
    assert stored | {"hash": "", "parent_module": ""} == released | {"hash": "", "parent_module": ""}
    assert (stored["collective"], stored["replica_groups"], stored["comm_bytes"]) == ("all_reduce", [[0, 1, 2, 3]], 512)
    assert "0 -> 1;" in (tmp_path / "blocks" / "stablehlo" / "dependency_graph.dot").read_text()
    with gym.make("mlir_rl:MlirRL-v1", benchmarks_folder_path=tmp_path / "blocks") as env:
        product, relu = (mlir_rl.compile(benchmark.program) for benchmark in env.unwrapped.benchmarks)
    (x, weights), (want,) = arrays(cases, "sharded")
    assert_close(relu(sum(map(product, np.hsplit(x, 4), np.vsplit(weights, 4)))), want)
    with pytest.raises(MlirRLError, match="all_reduce needs several devices"):
        mlir_rl.from_stablehlo((cases / "sharded.mlir").read_text())


def test_a_block_that_only_moves_data_makes_no_benchmark(capsys, tmp_path):
    ops = "stablehlo.reshape %x : (tensor<4xf32>) -> tensor<4xf32>\n%y = stablehlo.abs %z : tensor<4xf32>"
    (tmp_path / "two.mlir").write_text(ADD.replace("%y = OP", f"%z = {ops}"))
    command(capsys, "split", tmp_path / "two.mlir", "--individual")
    assert [path.name for path in (tmp_path / "two_blocks").glob("*.mlir")] == ["mini_module_1.mlir"]


def test_a_split_function_that_reorders_dependent_ops_is_refused(cases, tmp_path):
    with pytest.raises(MlirRLError, match="before an op whose result it needs"):
        parse_and_split_mlir(cases / "mlp.mlir", tmp_path, lambda operations: linear_split(operations, 2)[::-1])


def test_the_command_imports_a_file_as_windows_saves_it(capsys, tmp_path):
    text = ADD.replace("OP", "stablehlo.add %x, %x : tensor<4xf32>").replace("\n", "\r\n")
    (tmp_path / "add.mlir").write_bytes(text.encode("utf-8-sig"))
    command(capsys, "import", tmp_path / "add.mlir")
    assert mlir_rl.compile(Program.from_file(tmp_path / "add.linalg.mlir"))(np.ones(4, np.float32)).tolist() == [2] * 4


@pytest.mark.parametrize(
    ("op", "cause"),
    [
        (
            "stablehlo.custom_call @mine(%x) : (tensor<4xf32>) -> tensor<4xf32>",
            "stablehlo.custom_call cannot be lowered",
        ),
        ("stablehlo.add %x, %x : tensor<5xf32>", "different type"),
    ],
)
def test_bad_stablehlo_is_explained_with_its_place(capsys, tmp_path, op, cause):
    (tmp_path / "bad.mlir").write_text(ADD.replace("OP", op))
    message = refusal(capsys, "import", tmp_path / "bad.mlir")
    assert "bad.mlir:2:" in message
    assert cause in message
