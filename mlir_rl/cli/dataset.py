"""Write measured episodes, with their action masks, as a Minari data set."""

import argparse
from collections import Counter
from pathlib import Path

from tqdm import tqdm

from mlir_rl.cli.output import count, print_json
from mlir_rl.errors import MlirRLError
from mlir_rl.measure.cache import FILE_NAME, cache_folder
from mlir_rl.offline.episodes import episodes_of
from mlir_rl.offline.sources import series_in


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", type=Path, metavar="OUT", help="a new folder")
    kinds = "caches, archives of measurements, or folders of those, such as a clone's measurements"
    parser.add_argument(
        "--from", dest="sources", nargs="+", type=Path, metavar="PATH", help=f"{kinds}; default: your cache"
    )
    parser.add_argument("--episodes", type=count, metavar="N", help="a random sample of so many; default: all")
    parser.add_argument("--threads", type=count, default=1, help="of the environment")


def execute(options: argparse.Namespace) -> None:
    from mlir_rl.offline.dataset import check_free, write_dataset  # Minari is an extra

    check_free(options.out)
    sources = options.sources or [path for path in [cache_folder() / FILE_NAME] if path.exists()]
    series, left_out = [each for path in sources for each in series_in(path, options.threads)], Counter[str]()
    episodes = episodes_of(series, options.threads, options.episodes, left_out)
    written = write_dataset(options.out, tqdm(episodes, "Episodes", options.episodes, leave=False), options.threads)
    notes = [f"{number:,} schedules are left out, since {reason}" for reason, number in left_out.items() if number]
    if not written:
        advice = "play some episodes first, or in a clone of mlir-rl add: --from measurements"
        where = ", ".join(map(str, options.sources or [cache_folder()]))
        raise MlirRLError(f"{where}: it has no measured episode; {'; '.join([*notes, advice])}")
    if options.json:
        print_json({"path": str(options.out), "episodes": written, "left_out": dict(+left_out)})
    else:
        print(f"Wrote {written:,} episodes to {options.out}", *notes, sep="\n")
