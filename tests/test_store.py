from mlir_rl import store as stores
from mlir_rl.store import Store


def test_an_entry_is_made_once_for_each_scope_and_again_when_damaged(tmp_path):
    store = Store(tmp_path / "objects", "one")
    assert [store.get("key", lambda: b"first"), store.get("key", lambda: b"second")] == [b"first"] * 2
    (path,) = store.folder.iterdir()
    assert store._replace(scope="other").get("key", lambda: b"third") == b"third"
    path.write_bytes(path.read_bytes()[:-1])
    assert store.get("key", lambda: b"fourth") == b"fourth"


def test_a_folder_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "file").touch()
    store = Store(tmp_path / "file" / "objects", "")
    assert store.get("key", lambda: b"made") == b"made"
    store.trim()


def test_it_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "MAX_BYTES", 300)
    store = Store(tmp_path, "")
    for key in "abcde":
        store.get(key, lambda: bytes(100))
    store.trim()
    assert len(list(tmp_path.iterdir())) == 2
