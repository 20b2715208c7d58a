"""The StableHLO importer on the files of openxla/stablehlo's `stablehlo/testdata`, against their expected values."""

import argparse
import re
from collections import Counter
from pathlib import Path
from random import Random
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

import mlir_rl
from mlir_rl.errors import MlirRLError
from mlir_rl.runtime.dtypes import dtype_of

_LEFT_OUT = re.compile(r"complex<|[x<]u?i[24]>")
_CONSTANT = re.compile(r"(%\w+) = stablehlo\.constant dense<(.*)> : (tensor<.*>)")
_INPUTS = re.compile(r"call @inputs\(\) : \(\)")
_ULPS, _ULPS_OF_SCALE, _ABSOLUTE = 3, 8, 1e-3
"""The files allow 3 units in the last place, or else 0.001. A sum in another order errs by its terms' last places."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--files", type=int, default=200, help="how many to draw")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pattern", default="*.mlir")
    parser.add_argument("--as-written", action="store_true", help="leave the inputs as constants")
    options = parser.parse_args()
    paths = [path for path in sorted(options.folder.glob(options.pattern)) if not _LEFT_OUT.search(path.read_text())]
    outcomes: Counter[str] = Counter()
    for path in tqdm(Random(options.seed).sample(paths, min(options.files, len(paths))), disable=None):
        outcome, detail = try_file(path.read_text(), options.as_written)
        outcomes[outcome] += 1
        if outcome != "right":
            tqdm.write(f"{outcome}: {path.name}: {detail}")
    print(dict(outcomes))


def try_file(text: str, as_written: bool) -> tuple[str, str]:
    inputs = [] if as_written else returned_constants(text, "inputs")
    try:
        program = mlir_rl.from_stablehlo(with_arguments(text, [type_ for _, type_ in inputs]))
    except MlirRLError as error:
        return "refused", str(error)
    try:
        results = mlir_rl.compile(program)(*(array_of(*constant) for constant in inputs))
    except MlirRLError as error:
        return "failed", str(error)
    expected = [array_of(*constant) for constant in returned_constants(text, "expected")]
    pairs = list(zip(results if isinstance(results, tuple) else [results], expected, strict=True))
    absolute = _ABSOLUTE if "expect_almost_eq" in text else 0.0
    for outcome, ulps_of_scale in (("wrong", _ULPS_OF_SCALE), ("right but for rounding", 0)):
        for got, want in pairs:
            if difference := first_difference(np.asarray(got), want, absolute, ulps_of_scale):
                return outcome, difference
    return "right", ""


def returned_constants(text: str, function: str) -> list[tuple[str, str]]:
    """The literal and the type of each value that the function returns."""
    found = re.search(rf"func\.func private @{function}\((.*?)\n +return ([^:]*):", text, re.DOTALL)
    if found is None:
        return []
    constants = {name: (literal, type_) for name, literal, type_ in _CONSTANT.findall(found[1])}
    return [constants[name.strip()] for name in found[2].split(",")]


def with_arguments(text: str, types: list[str]) -> str:
    """Make `@main` take the inputs, and get them through a function that gives back what it takes."""
    if not types:
        return text
    names, listed = ", ".join(f"%input{number}" for number in range(len(types))), ", ".join(types)
    declared = ", ".join(f"%input{number}: {type_}" for number, type_ in enumerate(types))
    identity = f"func.func private @given({declared}) -> ({listed}) {{ return {names} : {listed} }} "
    text = _INPUTS.sub(f"call @given({names}) : ({listed})", text)
    return text.replace("func.func public @main()", f"{identity}func.func public @main({declared})")


def array_of(literal: str, type_: str) -> NDArray[Any]:
    *sizes, element = type_.removeprefix("tensor<").removesuffix(">").split("x")
    shape, dtype = tuple(map(int, sizes)), dtype_of(element)
    if not literal.startswith('"'):
        flat = np.array([_number(word, dtype) for word in re.findall(r"[^][, ]+", literal)], dtype)
    elif element == "i1" and len(literal) < 2 * np.prod(shape):
        flat = np.unpackbits(np.frombuffer(bytes.fromhex(literal[3:-1]), np.uint8), bitorder="little").astype(bool)
    else:
        flat = np.frombuffer(bytes.fromhex(literal[3:-1]), dtype)
    return np.resize(flat, shape)


def _number(word: str, dtype: np.dtype[Any]) -> Any:
    if word.startswith("0x"):
        return np.array(int(word, 16), f"u{dtype.itemsize}").view(dtype)[()]
    return word == "true" if dtype.kind == "b" else int(word) if dtype.kind in "iu" else float(word)


def first_difference(got: NDArray[Any], want: NDArray[Any], absolute: float, ulps_of_scale: int) -> str:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"got {got.dtype} {got.shape} for {want.dtype} {want.shape}"
    if want.dtype.kind in "biu":
        agrees = got == want
    else:
        limits = ml_dtypes.finfo(want.dtype)  # type: ignore[no-untyped-call]
        got, want = got.astype(np.float64), want.astype(np.float64)
        finite = np.abs(want[np.isfinite(want)])
        scale = float(np.median(finite)) if finite.size else 0.0
        allowance = max(absolute, float(limits.tiny)) + ulps_of_scale * float(limits.eps) * scale
        agrees = np.isclose(got, want, (_ULPS + ulps_of_scale) * float(limits.eps), allowance, equal_nan=True)
    if np.all(agrees):
        return ""
    first = np.argmin(agrees)
    return f"{np.sum(~agrees)} of {want.size} differ, as {got.flat[first]} for {want.flat[first]}"


if __name__ == "__main__":
    main()
