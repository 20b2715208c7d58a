import json
import lzma
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from measurements.collect import FOLDER, archives
from measurements.fit import pessimistic
from measurements.programs import PATH as BLOCKS
from mlir_rl import MlirRLError, Program
from mlir_rl.agent.cost_model import Timings
from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.benchmarks.kernel_list import kernel_list
from mlir_rl.benchmarks.mixed_suite import shape_of
from mlir_rl.benchmarks.sources import select
from mlir_rl.ir.screening import Generated
from mlir_rl.measure.archive import SUFFIX, read_archive, write_archive
from mlir_rl.search.driver import known_plans
from tests.support import FORMATS

SAMPLE = FORMATS / f"archive-v1{SUFFIX}"


def test_an_archive_in_format_1_opens_replays_and_is_written_back_whole(tmp_path):
    archive = read_archive(SAMPLE)
    (record,) = archive.records
    assert len(known_plans(Program.from_text(record.code), list(record.times_ns.items()))) == len(record.times_ns) > 1
    write_archive(tmp_path / "copy", archive)
    assert read_archive(tmp_path / "copy") == archive


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data[:-9], "ended before"),
        (lambda data: b"{}", "not supported|ended before"),
        (
            lambda data: lzma.compress(lzma.decompress(data).replace(b'"format":1', b'"format":2')),
            "in format 1 .format",
        ),
    ],
)
def test_a_bad_archive_is_named(tmp_path, change, cause):
    (tmp_path / "bad").write_bytes(change(SAMPLE.read_bytes()))
    with pytest.raises(MlirRLError, match=f"bad: .*({cause})"):
        read_archive(tmp_path / "bad")


def test_the_committed_archives_are_small():
    assert 0 < sum(path.stat().st_size for path in FOLDER.glob(f"*{SUFFIX}")) < 15e6


def test_no_archive_or_block_trains_on_the_shape_of_a_held_out_program():
    held_out = {*map(shape_of, (*kernel_list(), *select("mixed", "eval"), *select("mixed", "validation")))}
    codes = {record.code for archive in archives() for record in archive.records if record.split == "train"}
    codes |= set(json.loads(lzma.decompress(BLOCKS.read_bytes()))["train"].values())
    drawn = [Benchmark("drawn", Generated(code)) for code in Random(0).sample(sorted(codes), 400)]
    assert not held_out.intersection(map(shape_of, drawn))


def test_a_schedule_that_the_ensemble_disagrees_about_is_taken_to_be_slow():
    agreed = [1e9] * 8
    guesses = ([*agreed, 4e9, 2e9], [3 * each for each in (*agreed, 4e9, 8e9)])
    ensemble = [SimpleNamespace(cycles_of=lambda _, own=own: np.array(own)) for own in guesses]
    times = pessimistic(ensemble, Timings(torch.zeros(10, 1), torch.arange(10), torch.zeros(10))).log_times.exp()
    assert times[:9].tolist() == pytest.approx([1] * 8 + [4], rel=1e-4)
    assert times[9] > 8
