"""Show, export, merge or prune the cache of measurements."""

import argparse
from contextlib import closing
from pathlib import Path
from typing import Any

from mlir_rl.cli.output import count, print_json, print_table
from mlir_rl.errors import MlirRLError
from mlir_rl.measure import upkeep
from mlir_rl.measure.cache import Cache, cache_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = ("show", "export", "merge", "prune")
    parser.add_argument("action", nargs="?", type=str.lower, choices=actions, default="show")
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE", help="to export to, or caches to merge in")
    parser.add_argument("--other-machines", action="store_true", help="prune what other kinds of CPU measured too")
    parser.add_argument("--keep", type=count, metavar="N", help="prune all but each program's N fastest schedules too")


def execute(options: argparse.Namespace) -> None:
    action, files = options.action, options.files
    if not {"export": len(files) == 1, "merge": files}.get(action, not files):
        wanted = {"export": "one file to write", "merge": "one or more caches to read"}.get(action, "no file")
        raise MlirRLError(f"cache {action} takes {wanted}")
    if action != "prune" and (options.other_machines or options.keep):
        raise MlirRLError("--other-machines and --keep are for cache prune")
    done: dict[str, Any] = {}
    with closing(Cache(folder := cache_folder())) as cache:
        if action == "export":
            upkeep.export(cache, files[0])
            done["exported"] = str(files[0])
        elif action == "merge":
            done["added"] = sum(upkeep.merge(cache, each) for each in files)
        elif action == "prune":
            done["removed"] = upkeep.prune(cache, options.other_machines, options.keep)
        groups = upkeep.groups(cache)
    size = sum(path.stat().st_size for path in folder.rglob("[!.]*") if path.is_file())
    if options.json:
        totals = {"folder": str(folder), "bytes": size, "measurements": sum(each.measurements for each in groups)}
        print_json(done | totals | {"groups": [each._asdict() for each in groups]})
        return
    for what, value in done.items():
        print(f"{what}: {value}")
    print(f"{folder}: {size / 2**20:,.1f} MiB")
    print_table(upkeep.Group._fields, groups)
