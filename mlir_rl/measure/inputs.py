"""Choosing inputs that make a check mean something, and finding the right answer to them."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mlir_rl.compiler.executable import Executable
from mlir_rl.errors import KernelError, ProgramError
from mlir_rl.ir.expr import Apply, Constant
from mlir_rl.ir.program import Program
from mlir_rl.machine import Target, host
from mlir_rl.measure.checking import roughly
from mlir_rl.reference.frame import UndecidedError
from mlir_rl.reference.interpreter import Answer, Interpreter
from mlir_rl.reference.interval import Interval, any_value
from mlir_rl.reference.nodes import NoRuleError
from mlir_rl.reference.probes import Influence
from mlir_rl.runtime.buffers import Array, Recipe, aligned_empty, seeded
from mlir_rl.runtime.signature import Buffer
from mlir_rl.schedule.schedule import Plan

_PLAIN = Recipe(signed=True, largest_integer=127)
_LIKE_WEIGHTS = Recipe(signed=True, like_weights=True)
_RELU_GAIN = 2.3
"""Weights this much larger keep a signal's size through a matrix and a ReLU."""
_OTHER_RECIPES = (
    Recipe(signed=False),
    Recipe(signed=True, scale=1 / 32, largest_integer=2),
    Recipe(signed=True, scale=16.0, largest_integer=31),
    Recipe(signed=False, like_weights=True, largest_integer=2),
    Recipe(signed=True, scale=1 / 1024, largest_integer=1),
    Recipe(signed=False, like_weights=True, scale=0.05, largest_integer=1),
    Recipe(signed=False, scale=16.0, largest_integer=100),
    Recipe(signed=True, scale=1024.0),
    Recipe(signed=True, scale=2.0**24),
)
_ENOUGH_KNOWN = 0.98
_ENOUGH = (1, _ENOUGH_KNOWN, 0, 0.2)
"""The quality of inputs at which the search for better ones ends."""
_MOST_FLOPS_SEARCHED, _MOST_OPS_SEARCHED = 4e9, 1000
"""Over all recipes tried, once one of them would do."""
_LARGER = 128
"""Enough for the exponential of a difference to overflow, and for most values to reach a clamp."""
_EXTREMA = ("arith.max", "arith.min")

_Answers = Callable[[list[Array]], Answer]


class Draw(NamedTuple):
    """How a program's inputs are made."""

    recipe: Recipe
    index_limit: int = 0
    """If not 0, integers are indices, and are drawn from 0 to below this."""
    gain: float = 1
    """A factor for the arguments that are floats."""

    @property
    def larger(self) -> "Draw":
        return self._replace(gain=_LARGER)


@dataclass(frozen=True)
class Reference:
    draw: Draw
    results: list[Interval]
    caveat: str = ""
    """What the check cannot see, if anything."""
    larger_results: list[Interval] = field(default_factory=list)
    """For `draw.larger`, if the program has guards that ordinary values never set off."""


class _Attempt(NamedTuple):
    draw: Draw
    answer: Answer


class UncheckableError(ProgramError):
    """No inputs were found on which the program gives anything to compare."""


def find_reference(program: Program) -> Reference:
    try:
        interpreter = Interpreter(program)
        reference = _search(program, partial(interpreter.run, probed=True))
        return replace(reference, larger_results=_larger_results(program, interpreter, reference.draw))
    except NoRuleError as error:
        caveat = f"the reference cannot interpret {error}, so results are compared with the root's alone"
        return replace(_search(program, _root_answers(program)), caveat=caveat)


def _larger_results(program: Program, interpreter: Interpreter, draw: Draw) -> list[Interval]:
    if not _has_guards(program) or _is_costly(program, 2):
        return []
    with suppress(UndecidedError, NoRuleError), np.errstate(over="ignore"):
        inputs = draw_inputs(program, draw.larger)
        if all(np.isfinite(each).all() for each in inputs) and (answer := interpreter.run(inputs)).overrun is None:
            return [_compact(result) for result in answer.results]
    return []


def _has_guards(program: Program) -> bool:
    """Whether it clamps, or takes a maximum that may serve to keep an exponential finite."""
    computes = (op.compute for op in program.operations.values() if op.compute)
    ops = [node for compute in computes for node in compute.nodes if isinstance(node, Apply)]
    extrema = [op for op in ops if op.name.startswith(_EXTREMA) and op.name.endswith("f")]
    bounds = (each.attribute.split()[0] for op in extrema for each in op.operands if isinstance(each, Constant))
    clamps = any(not bound.startswith("0x") and float(bound) for bound in bounds)
    return clamps or (bool(extrema) and any(op.name.startswith("math.exp") for op in ops))


def _is_costly(program: Program, runs: int) -> bool:
    return runs * program.flops > _MOST_FLOPS_SEARCHED or runs * len(program.operations) > _MOST_OPS_SEARCHED


def _root_answers(program: Program) -> _Answers:
    executable, buffers = Executable(Plan.of(program), Target(host())), program.signature.results

    def answer(inputs: list[Array]) -> Answer:
        results = [aligned_empty(buffer.shape, buffer.dtype) for buffer in buffers]
        for result, buffer in zip(results, buffers, strict=True):
            result[...] = 0 if buffer.seed is None else inputs[buffer.seed]
        workspace, overrun = aligned_empty([executable.workspace_bytes]), None
        try:
            executable.bind([*inputs, *results], workspace)()
        except KernelError:
            overrun = 2
        return Answer([roughly(result) for result in results], Influence(), overrun)

    return answer


def _search(program: Program, answers: _Answers) -> Reference:
    """Try inputs until every op affects the results, or else take the best."""
    best: _Attempt | None = None
    index_limit = 0
    for tried, recipe in enumerate(_recipes(program), 1):
        with suppress(UndecidedError):
            attempt = _attempt(answers, program, Draw(recipe, index_limit))
            best, index_limit = max(best or attempt, attempt, key=_quality), attempt.draw.index_limit
        wanted = _ENOUGH[:2] if tried > 1 and _is_costly(program, tried) else _ENOUGH
        if best and _quality(best)[: len(wanted)] >= wanted:
            break
    if best is None or all(each.value.size and np.isnan(each.value).all() for each in best.answer.results):
        cause = "it gives NaN, or rounding decides where it writes, on every input tried, so nothing can be checked"
        raise UncheckableError(f"{program.origin}: {cause}")
    return Reference(best.draw, [_compact(result) for result in best.answer.results], _caveat(best.answer))


def _attempt(answers: _Answers, program: Program, draw: Draw) -> _Attempt:
    """With integers drawn from a narrower range, if that keeps every index in its table."""
    first = attempt = _Attempt(draw, answers(draw_inputs(program, draw)))
    takes_integers = any(buffer.dtype.kind in "iu" for buffer in program.signature.inputs)
    while (size := attempt.answer.overrun) is not None and takes_integers and draw.index_limit != 1:
        # Indices may be computed from the integers, so that a table's size is only a first guess at their limit.
        draw = draw._replace(index_limit=max(1, min(size, draw.index_limit // 4) if draw.index_limit else size))
        attempt = _Attempt(draw, answers(draw_inputs(program, draw)))
    return attempt if attempt.answer.overrun is None else first


def draw_inputs(program: Program, draw: Draw) -> list[Array]:
    signature, recipe = program.signature, draw.recipe
    chosen = [recipe] * len(signature.inputs)
    if recipe == _LIKE_WEIGHTS and signature.weights:
        # A signal that fades from layer to layer would hide a fault in the first ones.
        is_matrix = (sum(size > 1 for size in buffer.shape) > 1 for buffer in signature.weights)
        weights = [recipe._replace(scale=_RELU_GAIN) if each else recipe for each in is_matrix]
        chosen = [_PLAIN] * len(signature.arguments) + weights
    for number in range(len(signature.arguments)):
        chosen[number] = chosen[number]._replace(scale=chosen[number].scale * draw.gain)
    return [_drawn(buffer, seed, chosen[seed], draw.index_limit) for seed, buffer in enumerate(signature.inputs)]


def _recipes(program: Program) -> Iterator[Recipe]:
    """The most telling first."""
    products = sum(op.family not in ("elementwise", "reduction") for op in program.operations.values())
    is_deep = products > 2 or program.signature.weights
    yield from (_LIKE_WEIGHTS, _PLAIN) if is_deep else (_PLAIN, _LIKE_WEIGHTS)
    has_half = any(buffer.element == "f16" for buffer in program.signature.inputs)
    yield from (each for each in _OTHER_RECIPES if not has_half or each.scale < np.finfo(np.float16).max.item())


def _drawn(buffer: Buffer, seed: int, recipe: Recipe, index_limit: int) -> Array:
    """An unsigned buffer gets the bits of a signed one, since the two programs have one hash."""
    array = seeded(replace(buffer, element=buffer.element.removeprefix("u")), seed, recipe)
    if index_limit and array.dtype.kind == "i":
        array[...] = np.random.default_rng(seed).integers(min(index_limit, np.iinfo(array.dtype).max), size=array.shape)
    return array.view(buffer.dtype)


def _known_share(result: Interval) -> float:
    if result.radius is None and not result.is_float:
        return 1.0
    unknown = (result.spread >= any_value(result.value.dtype)) | np.isnan(result.value)
    return 1 - float(np.mean(unknown)) if result.value.size else 1.0


def _quality(attempt: _Attempt) -> tuple[float, ...]:
    """Indices in range, the part of the results that is known, few hidden ops, and the part that a fault changes."""
    answer, (hidden, least_share) = attempt.answer, attempt.answer.influence
    return answer.overrun is None, min(_ENOUGH_KNOWN, *map(_known_share, answer.results)), -len(hidden), least_share


def _caveat(answer: Answer) -> str:
    hidden, least_share = answer.influence
    if hidden:
        named = ", ".join(hidden[:3]) + (f" or {len(hidden) - 3} more" if len(hidden) > 3 else "")
        return f"no inputs were found on which a fault in {named} would change the results, so that is not checked"
    if not least_share:
        return "no inputs were found on which the results depend on the arguments, so the check proves little"
    for number, result in enumerate(answer.results):
        if (known := _known_share(result)) < 1 / 2:
            return f"{1 - known:.0%} of result {number} is NaN, unset or decided by rounding, and so is hardly checked"
    return ""


def _compact(result: Interval) -> Interval:
    """Radii in single precision where that is enough. They are rounded up."""
    if result.radius is None or result.value.dtype.itemsize == 8:
        return result
    with np.errstate(over="ignore"):
        return Interval(result.value, np.asarray(result.radius * (1 + 2.0**-20), np.float32))
