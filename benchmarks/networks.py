"""Real networks beside OpenVINO, ONNX Runtime and Inductor: time a call, time to the first output, and memory."""

import argparse
import json
import re
import sys
import tempfile
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.models import MODELS, load_model
from benchmarks.runtimes import EAGER, INDUCTOR, OURS, PEERS, TURN_SECONDS, NetworkCase
from benchmarks.saved_kernel import SAVED, SavedCase
from mlir_rl.baselines.contender import Checkable, Contender, ContenderError, least_in_turns
from mlir_rl.cli.output import print_table
from mlir_rl.evaluation.standing import CAP, standing
from mlir_rl.units import duration

ROUNDS = 5
FIRST, WARM = "first answer", "warm cache"


def compare(name: str, options: argparse.Namespace) -> dict[str, Any]:
    """Every system starts in a new process with an empty cache, but for `WARM`, which finds that of `FIRST`."""
    module, inputs = load_model(name)
    expected = module(*inputs).numpy()
    del module
    runs = {FIRST: (OURS, FIRST, 0), WARM: (OURS, FIRST, 0)}
    runs |= {OURS: (OURS, OURS, options.budget)} if options.budget else {}
    runs |= {SAVED: (SAVED, SAVED, 0)}
    runs |= {peer: (peer, peer, 0) for peer in options.peers}
    contenders, seconds = {}, {}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        saved = folder / "kernel"
        for label, (system, cache, budget) in runs.items():
            module_name, own = "benchmarks.runtimes", folder / cache
            # Only our last run saves its kernel, since writing the weights out would slow the start of the next.
            save_to = saved if label == (OURS if options.budget else WARM) else None
            case: Checkable = NetworkCase(system, name, expected, options.threads, str(own), budget, save_to)
            if system == SAVED:
                module_name = "benchmarks.saved_kernel"
                case = SavedCase(saved, [each.numpy() for each in inputs], expected)
            contender = stack.enter_context(closing(Contender(module_name, options.threads)))
            try:
                seconds[label], contenders[label] = contender.prepare(case)[system], contender
            except ContenderError as error:
                if system not in PEERS:
                    raise SystemExit(f"{name}: our kernel fails: {error}") from None
                print(f"{name}: {label} is left out: {error}", file=sys.stderr)
        contenders.pop(WARM).close()
        turns = {label: partial(each.time, TURN_SECONDS) for label, each in contenders.items()}
        times = {label: min(each.values()) for label, each in least_in_turns(turns, ROUNDS, options.threads).items()}
        memory = {label: each.peak_bytes() for label, each in contenders.items()}
    return {"name": name, "times_ns": times, "first_output_seconds": seconds, "peak_bytes": memory}


def report(networks: list[dict[str, Any]]) -> None:
    speeds, costs, timed = [], [], dict[str, list[tuple[float, list[float]]]]()
    for network in networks:
        times, seconds, memory = network["times_ns"], network["first_output_seconds"], network["peak_bytes"]
        ours = OURS if OURS in times else FIRST
        peers = [times[peer] for peer in PEERS if peer in times]
        for label in dict.fromkeys((ours, FIRST)):
            timed.setdefault(label, []).append((times[label], peers))
        ratios = [f"{times[peer] / times[ours]:.2f}" if peer in times else "" for peer in PEERS]
        against = [f"{min(peers) / times[label]:.2f}" for label in (ours, FIRST)]
        speeds.append((network["name"], duration(times[ours]), against[0], *ratios, against[1]))
        waits = [f"{seconds[label]:.1f}" if label in seconds else "" for label in (FIRST, WARM, SAVED, INDUCTOR, OURS)]
        sizes = [f"{memory[label] / 1e6:.0f}" if label in memory else "" for label in (FIRST, ours, SAVED, EAGER)]
        costs.append((network["name"], *waits, *sizes))
    print_table(("the peer's time over ours", "our time", "fastest peer", *PEERS, FIRST), speeds)
    titles = ("first output (s)", FIRST, WARM, SAVED, INDUCTOR, "with the budget")
    print_table((*titles, f"memory (MB): {FIRST}", "with the budget", SAVED, EAGER), costs)
    for label, pairs in timed.items():
        if found := standing(pairs):
            print(f"{label}: geometric mean {found.mean:.2f} (cap {CAP:g}), worst {found.worst:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=120, help="seconds for each network")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--only", default="", metavar="REGEX", help="of the networks' names")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--out", type=Path, default=Path("outputs/networks.json"))
    options = parser.parse_args()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    networks = []
    for name in (name for name in MODELS if re.search(options.only, name)):
        networks.append(compare(name, options))
        print(networks[-1], file=sys.stderr)
        options.out.write_text(json.dumps(networks, indent=2))
    report(networks)


if __name__ == "__main__":
    main()
