"""The table and the chart of `benchmarks.peers`."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from mlir_rl.evaluation.standing import CAP, Standing, standing
from mlir_rl.search.methods import GUIDED
from mlir_rl.units import duration

OURS = "mlir-rl"
FIRST = "first answer"
PEERS = ("PyTorch", "oneDNN", "IREE", "TVM")
GROUPS = {"all": "", "matmuls": "matmul", "convolutions": "conv"}
_MOSTLY_CALL_NS = 10_000
"""Below this, a time shows the call from Python more than the kernel."""
Kernel = dict[str, Any]


def ratio(kernel: Kernel, peer: str) -> float | None:
    """The peer's best time over ours."""
    times = kernel["times_ns"]
    return min(times[peer].values()) / times[OURS][OURS] if peer in times else None


def against(kernels: list[Kernel], peers: list[str], ours: str = OURS) -> Standing | None:
    """Beside the fastest of `peers` on each kernel."""
    timed = (kernel["times_ns"] for kernel in kernels if ours in kernel["times_ns"])
    return standing((times[ours][OURS], [ns for p in peers for ns in times.get(p, {}).values()]) for times in timed)


def write_report(report: dict[str, Any], folder: Path) -> str:
    kernels = report["kernels"]
    peers = [peer for peer in PEERS if any(peer in (*kernel["times_ns"], *kernel["missing"]) for kernel in kernels)]
    rows = [["Kernel", "Our time", "Fastest peer", *peers, "First answer"], ["---"] * (4 + len(peers))]
    for kernel in kernels:
        first = against([kernel], peers, FIRST)
        cells = (_fastest(kernel, peers), *(_cell(kernel, p) for p in peers), f"{first.worst:.2f}" if first else "")
        rows.append([kernel["name"], duration(kernel["times_ns"][OURS][OURS]), *cells])
    groups = {title: [each for each in kernels if family in each["family"]] for title, family in GROUPS.items()}
    groups["over 10 us"] = [each for each in kernels if each["times_ns"][OURS][OURS] > _MOSTLY_CALL_NS]
    for title, members in groups.items():
        found = [against(members, peers), *(against(members, [peer]) for peer in peers)]
        found.append(against(members, peers, FIRST))
        rows.append([f"**Mean, {title}**", "", *(f"**{each.mean:.2f}**" if each else "" for each in found)])
        rows.append([f"Worst, {title}", "", *(f"{each.worst:.2f}" if each else "" for each in found)])
    text = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    text += f"\nEach ratio is the peer's time over ours. Means are geometric, and cap each ratio at {CAP:g}.\n"
    text += "The last column is the fastest peer's time over that of our answer with `budget=0`.\n"
    if (method := report.get("method", GUIDED)) != GUIDED:
        text += f"These come from {method} search, which is not the default method, and so are no headline figures.\n"
    (folder / "peers.md").write_text(text)
    _chart(report, peers).savefig(folder / "peers.png", dpi=110)
    return text


def _fastest(kernel: Kernel, peers: list[str]) -> str:
    ratios = [(each, peer) for peer in peers if (each := ratio(kernel, peer))]
    return "{:.2f} ({})".format(*min(ratios)) if ratios else ""


def _cell(kernel: Kernel, peer: str) -> str:
    if peer not in kernel["times_ns"]:
        return kernel["missing"].get(peer, "").replace("|", "/")[:80]
    times = kernel["times_ns"][peer]
    return f"{ratio(kernel, peer):.2f}" + f" ({min(times, key=times.get)})" * (peer != "IREE")


def _chart(report: dict[str, Any], peers: list[str]) -> Figure:
    kernels = report["kernels"]
    figure = Figure(figsize=(9, 1.5 + 0.24 * len(kernels)), layout="constrained")
    axes = figure.subplots()
    for peer, marker in zip(peers, "os^D", strict=False):
        if points := [(each, row) for row, kernel in enumerate(kernels) if (each := ratio(kernel, peer))]:
            axes.plot(*zip(*points, strict=True), marker, label=peer)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(kernels)), [kernel["name"] for kernel in kernels])
    axes.set(
        xscale="log", ylim=(len(kernels), -1), xlabel="the peer's time over ours: right of the line, we are faster"
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_title(f"Threads: {report['threads']}. Tuning: {report['budget']:g} s a kernel")
    axes.grid(alpha=0.3)
    axes.legend()
    return figure
