"""Writing episodes as a Minari data set."""

import re
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from mlir_rl.errors import MlirRLError
from mlir_rl.files import make_folder, write_text
from mlir_rl.offline.episodes import Episode
from mlir_rl.registry import DEFAULT_ID

try:
    import h5py  # noqa: F401 (Minari would ask for it only as it writes.)
    import minari
    from minari.data_collector.episode_buffer import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage
except ImportError as error:
    raise MlirRLError(f'this needs Minari ({error}); in a clone of mlir-rl, run: pip install ".[dataset]"') from None

FORMAT_VERSION = 1
_PROGRAMS = "programs"
_DESCRIPTION = "Measured schedules of linalg programs, as episodes of MlirRL-v1. The last reward is log(speedup)."


def check_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise MlirRLError(f"{folder}: it exists already; remove it, or choose another name")
    make_folder(folder.absolute().parent)


def write_dataset(folder: Path, episodes: Iterable[Episode], threads: int) -> int:
    """Gives the number of episodes. Without any, or if it is interrupted, it leaves nothing behind."""
    folder = folder.resolve()
    with tempfile.TemporaryDirectory(prefix=".draft", dir=folder.parent) as temporary:
        draft, facts = Path(temporary, "dataset"), list[dict[str, Any]]()
        make_folder(draft / _PROGRAMS)
        spec = gymnasium.spec(DEFAULT_ID)
        with gymnasium.make(spec, measure="simulated") as env:
            spaces = env.observation_space, env.action_space
        own = {"benchmarks_folder_path": str(folder / _PROGRAMS), "threads": threads}
        storage = MinariStorage.new(draft / "data", *spaces, replace(spec, kwargs=spec.kwargs | own))
        storage.update_episodes(_buffers(episodes, draft / _PROGRAMS, facts))
        if not facts:
            return 0
        storage.update_episode_metadata(facts)
        name = folder.name if re.fullmatch(r"[\w-]+-v[0-9]+", folder.name) else "mlir-rl-v0"  # Minari wants a version
        described = {"dataset_id": name, "description": _DESCRIPTION, "minari_version": minari.__version__}
        storage.update_metadata(described | {"mlir_rl_format": FORMAT_VERSION})
        draft.rename(folder)
    return len(facts)


def _buffers(episodes: Iterable[Episode], programs: Path, facts: list[dict[str, Any]]) -> Iterator[EpisodeBuffer]:
    """One at a time, so that memory stays small. It adds to `facts` as it goes."""
    for episode in episodes:
        if not (file := programs / f"{episode.program.name}.mlir").exists():
            write_text(file, episode.program.code)
        is_last = np.arange(len(episode.actions)) == len(episode.actions) - 1
        facts.append(episode.facts)
        yield EpisodeBuffer(
            options={"benchmark": episode.program.name},
            observations=episode.observations,
            actions=np.array(episode.actions),
            rewards=np.where(is_last, episode.reward, 0),
            terminations=is_last,
            truncations=np.zeros_like(is_last),
            infos={"action_mask": episode.masks},
        )
