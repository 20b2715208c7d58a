"""Comparing a kernel's results with the right ones."""

from collections.abc import Callable, Sequence

import numpy as np

from mlir_rl.reference.floats import epsilon
from mlir_rl.reference.interval import Array, Interval, is_float, outside

_CHUNK = 1 << 15


def poison(array: Array) -> None:
    """Fill with NaN, or with a large integer, so that an element left unwritten shows."""
    array.reshape(-1).view(np.uint8).fill(0xFF if is_float(array.dtype) or array.dtype == np.uint8 else 0xA5)


def checksums(arrays: Sequence[Array]) -> list[int]:
    """Quick enough to take after each kernel's first run."""
    flat = [array.reshape(-1).view(np.uint8) for array in arrays]
    return [int(each[: each.size & -8].view(np.uint64).sum()) + int(each[each.size & -8 :].sum()) for each in flat]


def mismatch(results: Sequence[Array], right: Sequence[Interval], source: str = "the reference") -> str | None:
    """Where `results` first leave their tolerance."""
    for number, (got, wanted) in enumerate(zip(results, right, strict=True)):
        flat, whole = got.reshape(-1), wanted.moved(np.ravel)
        for start in range(0, flat.size, _CHUNK):
            ours, theirs = flat[start : start + _CHUNK], _chunk(whole, start)
            with np.errstate(all="ignore"):
                wrong = outside(ours, theirs._replace(value=theirs.value.view(ours.dtype)))
            if wrong.any():
                first = int(wrong.argmax())
                where = [int(index) for index in np.unravel_index(start + first, got.shape)]
                margin = "" if theirs.radius is None else f" to within {theirs.radius[first]:.2g}"
                value = theirs.value.view(ours.dtype)[first]
                return f"in result {number}, element {where} is {ours[first]!s}, and {source} gives {value!s}{margin}"
    return None


def loosened(right: Sequence[Interval], slack: float) -> Sequence[Interval]:
    """For Winograd's convolution, whose errors are larger, and come from an element's neighbours too."""

    def wider(each: Interval) -> Interval:
        if each.radius is None or not each.is_float:
            return each
        sample = each.radius.reshape(-1)[:: 1 + 2 * (each.radius.size // _CHUNK)]
        sample = sample[(sample > 0) & np.isfinite(sample)]
        with np.errstate(over="ignore"):
            return each._replace(radius=slack * (each.radius + (np.median(sample) if sample.size else 0)))

    return [wider(each) for each in right] if slack else right


def roughly(
    result: Array, ulps: Callable[[float], float] = lambda unit: unit**-0.5, typical_quantile: float = 0.25
) -> Interval:
    """For results that come without radii. `ulps` gives the tolerance from the epsilon; by default, half the digits."""
    if not is_float(result.dtype):
        return Interval(result)
    sizes, unit = np.nan_to_num(np.abs(result.astype(np.float64)), posinf=0), epsilon(result.dtype)
    typical = np.quantile(sizes, typical_quantile) if sizes.size else 0  # the large values of a mask are not typical
    return Interval(result, np.asarray(ulps(unit) * unit * (sizes + typical)))


def _chunk(flat: Interval, start: int) -> Interval:
    return flat.moved(lambda array: array[start : start + _CHUNK])
