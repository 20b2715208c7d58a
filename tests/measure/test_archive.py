import lzma

import pytest

from measurements.collect import FOLDER
from mlir_rl import MlirRLError, Program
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
