"""What a training run was started with."""

from pathlib import Path

import yaml

from mlir_rl.errors import MlirRLError
from mlir_rl.files import read_text

FILE = Path(".hydra/overrides.yaml")
_DEFAULT = "default"
_NO_SETTING = ("seed=", "resume=")


def setting_and_seed(folder: Path) -> tuple[str, int]:
    """The setting is equal for runs that differ in their seed alone."""
    file = folder / FILE
    try:
        overrides = yaml.safe_load(read_text(file)) if file.exists() else []
        setting = " ".join(sorted(each for each in overrides if not each.startswith(_NO_SETTING))) or _DEFAULT
        seeds = [int(each.removeprefix("seed=")) for each in overrides if each.startswith("seed=")]
    except (yaml.YAMLError, TypeError, AttributeError, ValueError):
        raise MlirRLError(f"{file}: it is no list of overrides") from None
    return setting, seeds[-1] if seeds else 0


def differences(settings: list[str]) -> tuple[list[str], list[str]]:
    """The `key=value` words that all have, and each without those."""
    words = [setting.split() for setting in settings]
    shared = [word for word in words[0] if "=" in word and all(word in each for each in words)] * (
        len(set(settings)) > 1
    )
    return shared, [_named(" ".join(word for word in own if word not in shared)) for own in words]


def _named(setting: str) -> str:
    return "default training" if setting in ("", _DEFAULT) else setting
