"""Checkpoints: tensors and plain data only, so that loading one runs no code."""

import io
import os
import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch

from mlir_rl.env.actions import spaces_of
from mlir_rl.errors import MlirRLError, refuse_newer
from mlir_rl.files import AnyPath, replacing
from mlir_rl.schedule.transformation import Menu

FORMAT_VERSION = 1
FILE_NAME = "checkpoint.pt"
POLICY_FILE_NAME = "policy.pt"
"""A checkpoint with the networks alone."""
SHIPPED = "shipped"
"""Names the policy in the package. A file or folder of that name is `./shipped`."""


def locate(policy: AnyPath, menu: Menu | None = None) -> Path:
    """A file, a run's folder, or `SHIPPED`, which for the menu of a v0 id is the policy that has its spaces."""
    if policy == SHIPPED:
        return Path(__file__).with_name("policy-v0.pt" if menu and menu.feature_version == 1 else POLICY_FILE_NAME)
    return Path(policy) / FILE_NAME if os.path.isdir(policy) else Path(policy)


def save(path: Path, contents: dict[str, Any]) -> None:
    data = io.BytesIO()
    torch.save({"format": FORMAT_VERSION, **contents}, data)
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(data.getbuffer())
        file.flush()
        os.fsync(file.fileno())


def load(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise MlirRLError(f"{path}: {error.strerror}") from None
    try:
        intact = zipfile.ZipFile(io.BytesIO(data)).testzip() is None  # torch ignores the checksums that it writes
        contents = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True) if intact else None
    except (RuntimeError, EOFError, ValueError, LookupError, pickle.UnpicklingError, zipfile.BadZipFile, zlib.error):
        contents = None
    if not isinstance(contents, dict) or not isinstance(contents.get("format"), int):
        raise MlirRLError(f"{path}: it is damaged, or no mlir-rl checkpoint")
    refuse_newer(path, contents["format"], FORMAT_VERSION)
    if not isinstance(contents.get("spaces"), dict):
        raise MlirRLError(f"{path}: it is damaged, or no mlir-rl checkpoint")
    return contents


def check_spaces(path: Path, contents: dict[str, Any], menu: Menu) -> None:
    for key, wanted in spaces_of(menu).items():
        if (found := contents["spaces"].get(key)) != wanted:
            raise MlirRLError(f"{path}: it is for other spaces: it was trained with {key}={found}, not {wanted}")
