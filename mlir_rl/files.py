"""Reading users' files, and writing ours without ever leaving half of one."""

import io
import json
import os
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mlir_rl.errors import MlirRLError
from mlir_rl.limits import Limits, how_to_raise

AnyPath = str | os.PathLike[str]
_CHUNK_BYTES = 1 << 20


def read_text(path: AnyPath) -> str:
    most_gib, data = Limits.in_force().file_gib, bytearray()
    try:
        size = os.stat(path).st_size
        with open(path, "rb") as file:  # in pieces, since a pipe has no size
            while max(size, len(data)) <= most_gib * 2**30:
                if not (chunk := file.read(_CHUNK_BYTES)):
                    return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
                data += chunk
        raise MlirRLError(f"{path}: the file is larger than the limit of {most_gib:g} GiB; {how_to_raise('file_gib')}")
    except OSError as error:
        raise MlirRLError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise MlirRLError(f"{path}: not UTF-8 text (byte {error.start}); save it as UTF-8") from None


def read_json(path: AnyPath, parse_int: Callable[[str], Any] = int) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for name, count in Counter(name for name, _ in pairs).most_common(1):
            if count > 1:
                raise MlirRLError(f"{path}: {name!r} is listed {count} times")
        return dict(pairs)

    text = read_text(path)
    try:
        return json.loads(text, object_pairs_hook=without_repeats, parse_int=parse_int)
    except json.JSONDecodeError as error:
        raise MlirRLError(f"{path}:{error.lineno}:{error.colno}: not valid JSON: {error.msg}") from None
    except ValueError:
        raise MlirRLError(f"{path}: it holds a number that is too long") from None
    except RecursionError:
        raise MlirRLError(f"{path}: it nests too deeply") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` once the block succeeds."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.draft")
    try:
        yield draft
        draft.replace(path)
    except OSError as error:
        raise MlirRLError(f"{path}: cannot write it: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(folder: Path) -> None:
    """Those that a killed process left. Nothing else may be writing there."""
    for draft in folder.glob(".*.draft"):
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MlirRLError(f"{folder}: cannot make this folder: {error.strerror}") from None


def packaged(folder: str) -> Path:
    """`conf` or `envs`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    installed = package / "_data" / folder
    return installed if installed.is_dir() else package.parent / folder
