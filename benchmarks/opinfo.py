"""The PyTorch importer on PyTorch's own OpInfo samples: each is imported, compiled, and compared with eager PyTorch.

python -m benchmarks.opinfo [--all] [--only OP ...] [--after OP] [--dtypes float32 ...] [--samples N]
"""

import argparse
import math
import random
import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import mlir_rl

COMMON = Path(__file__).with_name("opinfo_common.txt").read_text().split()
OPS = {op.full_name: op for op in op_db}
DTYPES = ("float32", "float16", "bfloat16", "int64", "uint8", "bool")
VERDICTS = ("right", "refused", "failed", "wrong")
"""From best to worst. A sample has failed if it imports and then does not run, or if its error is not ours."""

_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_SPECIAL_FLOATS = (math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 1e-4, 300.0)
_SPECIAL_INTEGERS = (0, 1, -1, 127, 128, 255, 2**31, 2**53 + 1, -(2**62) - 3, 2**63 - 1)
_ANY_OF_EQUALS = ("sort", "topk", "kthvalue", "median", "nanmedian", "mode")
"""PyTorch does not say which of several equal elements these give the position of."""
_COMPUTED_IN_HALF = ("nn.functional.grid_sample", "grid_sampler_2d")
"""PyTorch rounds these ops' coordinates to the half type, and we do not. So its answer in float32 is the right one."""
_UNDEFINED = ("empty", "new_empty")


@dataclass
class Case:
    op: Any
    leaves: list[Any]
    layout: pytree.TreeSpec
    label: str

    @property
    def tensors(self) -> list[Tensor]:
        return list(filter(torch.is_tensor, self.leaves))

    def __call__(self, given: Iterator[Tensor]) -> list[Tensor]:
        leaves = [next(given) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        arguments, keywords = pytree.tree_unflatten(leaves, self.layout)
        results = list(filter(torch.is_tensor, pytree.tree_leaves(self.op.op(*arguments, **keywords))))
        return results[:1] if self._has_ties and not keywords.get("stable") else results

    def __post_init__(self) -> None:
        first = self.tensors[0] if self.tensors and self.op.name in _ANY_OF_EQUALS else torch.empty(0)
        self._has_ties = len(torch.unique(first.double().nan_to_num())) < first.numel()

    # On AVX-512, oneDNN's GELU and convolutions put NaNs elsewhere than PyTorch's own kernels do.
    @torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    def expected(self) -> list[Tensor]:
        if self.op.name in _COMPUTED_IN_HALF and self.tensors[0].element_size() == 2:
            return [each.to(self.tensors[0].dtype) for each in self(each.float() for each in self.tensors)]
        with sdpa_kernel(SDPBackend.MATH):  # PyTorch's back ends disagree on a NaN under a causal mask.
            return self(each.clone() for each in self.tensors)


def _with_special_values(case: Case, dtype: torch.dtype, generator: random.Random) -> Case:
    """Integers after the first input may be indices, and the weights of some layers must be finite."""
    in_all = dtype.is_floating_point and not any(each in case.op.name for each in ("conv_transpose", "_norm"))

    def sprinkled(leaf: Any, is_first: bool) -> Any:
        if not torch.is_tensor(leaf) or leaf.dtype != dtype or not (in_all or is_first):
            return leaf
        flat, numbers = leaf.flatten().clone(), _SPECIAL_FLOATS if dtype.is_floating_point else _SPECIAL_INTEGERS
        for place in generator.sample(range(len(flat)), min(len(flat) // 4 + 1, len(flat), 24)):
            flat[place] = torch.tensor(generator.choice(numbers)).to(dtype)
        return flat.reshape(leaf.shape)

    leaves = [sprinkled(leaf, number == 0) for number, leaf in enumerate(case.leaves)]
    return Case(case.op, leaves, case.layout, f"special values in {case.label}")


def cases_of(name: str, dtype: torch.dtype, count: int, seed: int = 0) -> list[Case]:
    """Up to `count` samples that PyTorch itself can run, and the largest one again with special values."""
    op, generator, cases = OPS[name], random.Random(f"{seed} {name} {dtype}"), list[Case]()
    samples = list(op.sample_inputs("cpu", dtype)) if op.supports_dtype(dtype, "cpu") else []
    for sample in generator.sample(samples, len(samples)):
        leaves, layout = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        leaves = [
            leaf.contiguous() if torch.is_tensor(leaf) and leaf.layout == torch.strided else leaf for leaf in leaves
        ]
        if len(cases) < count and _runs(case := Case(op, leaves, layout, sample.summary())):
            cases.append(case)
    if cases:
        largest = max(cases, key=lambda case: case.tensors[0].numel())
        cases += filter(_runs, [_with_special_values(largest, dtype, generator)])
    return cases


def _runs(case: Case) -> bool:
    try:
        return bool(case.tensors and case.expected())
    except Exception:
        return False


def _difference(got: Tensor, want: Tensor, precision: torch.dtype) -> str | None:
    """Rounding errors scale with the typical element, since a sum may cancel."""
    tolerance = max(_TOLERANCES.get(each, 0) for each in (want.dtype, precision)) if want.is_floating_point() else 0
    sizes = want[want.isfinite()].abs().double() if tolerance else torch.empty(0)
    typical = max(float(sizes.median()) if len(sizes) else 0, 0.1)
    try:
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance * typical, equal_nan=True)
    except AssertionError as error:
        return " ".join(str(error).split())
    return None


def check(cases: Sequence[Case]) -> list[tuple[str, str]]:
    """A verdict and its reason for each case. They share one program, unless that does not run."""

    def together(*tensors: Tensor) -> list[Tensor]:
        given = iter(tensors)
        return [result for case in cases for result in case(given)]

    tensors, program = [each for case in cases for each in case.tensors], None
    try:
        program = mlir_rl.from_torch(together, tensors)
        results = iter(pytree.tree_leaves(mlir_rl.compile(program)(*tensors)))
    except Exception as error:
        if len(cases) > 1:
            return [verdict for case in cases for verdict in check([case])]
        is_refusal = program is None and isinstance(error, mlir_rl.MlirRLError)
        return [("refused" if is_refusal else "failed", f"{type(error).__name__}: {error}; {cases[0].label}")]
    verdicts = []
    for case in cases:
        differences = [_difference(next(results), want, case.tensors[0].dtype) for want in case.expected()]
        cause = next(filter(None, differences), None)
        verdicts.append(("wrong", f"{cause}; {case.label}") if cause else ("right", ""))
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="every op in op_db, and not just the common ones")
    parser.add_argument("--only", nargs="+", choices=OPS, metavar="OP")
    parser.add_argument("--after", metavar="OP", help="resume a run that got as far as this op")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--samples", type=int, default=4, help="for each op and type")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    names = options.only or ([name for name in OPS if not name.startswith(_UNDEFINED)] if options.all else COMMON)
    tallies = {dtype: Counter[str]() for dtype in options.dtypes}
    for name in names[names.index(options.after) + 1 if options.after else 0 :]:
        for dtype, tally in tallies.items():
            if cases := cases_of(name, getattr(torch, dtype), options.samples, options.seed):
                verdict, cause = max(check(cases), key=lambda each: VERDICTS.index(each[0]))
                tally[verdict] += 1
                print(verdict, name, dtype, cause, flush=True)
    for dtype, tally in tallies.items():
        print(f"{dtype}: of {tally.total()} ops,", ", ".join(f"{tally[each]} {each}" for each in VERDICTS))
    sys.exit(any(tally["wrong"] or tally["failed"] for tally in tallies.values()))


if __name__ == "__main__":
    main()
