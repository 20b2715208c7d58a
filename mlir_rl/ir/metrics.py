"""Counts of the ops in a module, and how they change."""

from collections import Counter
from collections.abc import Iterable

from mlir import ir

from mlir_rl.ir.bindings import walk

__all__ = ["count_number_of_operations", "get_diff_operation_count"]


def count_number_of_operations(module: ir.Module) -> dict[str, int]:
    """Op name to count, the module itself and all nested ops included."""
    return dict(Counter(op.name for op in walk(module)))


def get_diff_operation_count(
    before: Iterable[tuple[str, int]], after: Iterable[tuple[str, int]]
) -> tuple[tuple[str, int, str], ...]:
    """`(name, count after, change)` for every name in either, sorted by name. A change is `=`, `+3` or `-2`."""
    old, new = Counter(dict(before)), Counter(dict(after))
    return tuple(
        (name, new[name], f"{new[name] - old[name]:+d}" if new[name] != old[name] else "=")
        for name in sorted(old.keys() | new.keys())
    )
