import json

import pytest

import mlir_rl
from mlir_rl import MlirRLError, Program
from mlir_rl.benchmarks import Benchmarks, extract_bench_features_from_file
from tests.support import FIXTURES, FORMATS, HAZARDS, arguments_for, assert_close, hazard

FOLDER = FIXTURES / "hazards"


def load(tmp_path, text, folder=FOLDER):
    (tmp_path / "times.json").write_text(text, encoding="utf-8")
    return Benchmarks(benchmarks_folder_path=folder, json_file=tmp_path / "times.json")


def as_convolution(tmp_path, name):
    (tmp_path / "conv_2d_x.mlir").write_text((FOLDER / f"{name}.mlir").read_text())
    return load(tmp_path, '{"conv_2d_x": 5000}', tmp_path)[0]


def names_of(features):
    return [features.operations[tag].operation_name for tag in features.operation_tags]


def test_the_json_decides_what_loads_and_in_what_order(tmp_path):
    (tmp_path / "eval.json").write_text(json.dumps({"shifted": 900}))
    paths = {"json_file": FORMATS / "execution_times.json", "eval_json_file": tmp_path / "eval.json"}
    training, evaluation = (Benchmarks(flag, benchmarks_folder_path=FOLDER, **paths) for flag in (True, False))
    assert [(each.bench_name, each.root_exec_time) for each in training.data] == [("softmax", 2100), ("reverse", 310)]
    assert (len(evaluation), evaluation[0].bench_name) == (1, "shifted")


def test_features_hold_tagged_code():
    features = extract_bench_features_from_file("mine", FOLDER / "prime_matmul.mlir", 1000)
    assert features.operation_tags == ["operation_0", "operation_1"]
    assert 'tag = "operation_1"' in features.code
    assert features.operations["operation_1"].operation_type == "matmul"


def test_convolutions_are_rewritten_on_loading(tmp_path):
    features = as_convolution(tmp_path, "conv_3x3")
    assert (names_of(features), features.root_exec_time) == (["linalg.fill", "linalg.generic", "linalg.generic"], 5000)
    arguments = arguments_for(hazard("conv_3x3"))
    assert_close(mlir_rl.compile(Program.from_text(features.code))(*arguments), HAZARDS["conv_3x3"](*arguments))


def test_img2col_can_be_turned_off(tmp_path, monkeypatch):
    monkeypatch.setenv("DISABLE_IMG2COL", "1")
    assert names_of(as_convolution(tmp_path, "conv_3x3"))[-1] == "linalg.conv_2d_nchw_fchw"


def test_a_failed_img2col_warns_and_keeps_the_original(tmp_path):
    with pytest.warns(UserWarning, match="conv_2d_x: operation_1"):
        assert "depthwise" in names_of(as_convolution(tmp_path, "depthwise_batch"))[-1]


def test_json_as_people_save_it(tmp_path):
    assert load(tmp_path, '\ufeff{\r\n "reverse" : 1e6\r\n}\r\n')[0].root_exec_time == 1_000_000


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"reverse": 1000', "1:17: not valid JSON"),
        ("[1000]", "expected an object"),
        ('{"reverse": 0}', "positive"),
        ('{"reverse": NaN}', "positive"),
        ('{"reverse": true}', "positive"),
        ('{"reverse": 1.5}', "too small to be nanoseconds"),
        ('{"reverse": 1000, "reverse": 2000}', "listed 2 times"),
        ('{"../reverse": 1000}', "inside the benchmarks folder"),
        ('{"absent": 1000}', "lists it"),
    ],
)
def test_bad_json_names_the_file_and_the_cause(tmp_path, text, cause):
    with pytest.raises(MlirRLError, match=rf"times\.json.*{cause}"):
        load(tmp_path, text)
