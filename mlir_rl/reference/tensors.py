"""Ops that make, move and index the elements of tensors and memrefs."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from mlir_rl.reference.frame import Frame, Rule, UndecidedError
from mlir_rl.reference.interval import JUMP, Array, Interval, joined, select, undefined
from mlir_rl.reference.nodes import WEIGHT, Node

DYNAMIC = -(1 << 63)
_ELEMENTS_COPIED_IN_A_STEP = 1 << 14


def _number(scalar: Interval) -> int:
    return int(scalar.value.item())


def _merged(static: Sequence[int], dynamic: Sequence[Interval]) -> list[int]:
    given = map(_number, dynamic)
    return [next(given) if number == DYNAMIC else number for number in static]


def _shape(node: Node, sizes: Sequence[Interval]) -> list[int]:
    return _merged(node.types[0].shape, sizes)


def _literal(value: Any, shape: Sequence[int], dtype: np.dtype[Any]) -> Interval:
    array = np.asarray(value).astype(dtype, copy=False)
    return Interval(array.reshape(shape) if array.ndim else np.broadcast_to(array, shape))


def _constant(_: Frame, node: Node) -> Interval:
    return _literal(node.attributes["value"], *node.types[0][:2])


def _unset(frame: Frame, node: Node, *sizes: Interval) -> Interval:
    if WEIGHT in node.attributes:
        return frame.weights[node.attributes[WEIGHT]]
    if node.name == "bufferization.alloc_tensor" and (copied := sizes[node.groups()[1]]):
        return copied[0]
    blank = undefined(_shape(node, sizes), node.types[0].dtype)
    return blank.writable() if node.types[0].is_memref else blank


def _global(frame: Frame, node: Node) -> Interval:
    if (name := node.attributes["name"]) not in frame.globals:
        attributes = frame.function.globals[name].attributes
        initial, type_ = attributes.get("initial_value"), attributes["type"]
        frame.globals[name] = (
            _literal(initial, *type_) if isinstance(initial, np.ndarray) else undefined(*type_)
        ).writable()
    return frame.globals[name]


def _reshape(_: Frame, node: Node, source: Interval, *sizes: Interval) -> Interval:
    if node.name.endswith(".reshape"):
        shape = sizes[0].value.tolist()
    elif node.name.endswith("collapse_shape"):
        shape = [math.prod(source.value.shape[axis] for axis in group) for group in node.attributes["reassociation"]]
    else:
        shape = _merged(node.attributes.get("static_output_shape", node.types[0].shape), sizes)
    return source.moved(lambda array: array.reshape(shape))


def _layout(node: Node, dynamic: Sequence[Interval]) -> list[list[int]]:
    """The offsets, sizes and strides of a slice."""
    static = [node.attributes[f"static_{name}"] for name in ("offsets", "sizes", "strides")]
    numbers = iter(_merged([number for each in static for number in each], dynamic))
    return [[next(numbers) for _ in each] for each in static]


def _slices(frame: Frame, node: Node, whole: Interval, dynamic: Sequence[Interval]) -> tuple[tuple[Any, ...], bool]:
    """An index for the slice, moved into range, and whether it is beyond doubt."""
    slices, certain = [], all(each.radius is None for each in dynamic)
    for offset, size, stride, extent in zip(*_layout(node, dynamic), whole.value.shape, strict=True):
        reach = max(0, size - 1) * stride
        least, most = max(0, -reach), extent - 1 - max(0, reach)
        if size and not least <= offset <= most:
            frame.note_overrun(np.array(True), most + 1)
            offset, certain = min(max(offset, least), most), False
        end = offset + size * stride
        slices.append(slice(offset, end if end >= 0 else None, stride))
    return (*slices, ...), certain


def _extract_slice(frame: Frame, node: Node, source: Interval, *dynamic: Interval) -> Interval:
    place, certain = _slices(frame, node, source, dynamic)
    wanted, shape = list(node.types[0].shape), []
    for size in source.value[place].shape:  # the result may leave out dimensions of size 1
        if wanted and wanted[0] in (size, DYNAMIC):
            shape.append(size)
            wanted.pop(0)
    part = source.moved(lambda array: array[place].reshape(shape))
    if node in frame.in_place:
        part = part.moved(np.array)
    if node.types[0].is_memref and not certain:
        raise UndecidedError
    return part if node.types[0].is_memref else part.tidied().doubted(np.array(not certain))


def _written(target: Interval, place: Any, source: Interval) -> Interval:
    value = np.array(target.value)
    value[place] = source.value
    if target.radius is None and source.radius is None:
        return Interval(value)
    radius = np.array(np.broadcast_to(target.spread, value.shape))
    radius[place] = source.spread
    return Interval(value, radius).tidied()


def _updated(frame: Frame, node: Node, target: Interval, place: Any, source: Interval) -> Interval:
    if node in frame.in_place:
        target.write(place, source)
        return target
    frame.spend(target.value.size // _ELEMENTS_COPIED_IN_A_STEP)
    return _written(target, place, source)


def _insert_slice(frame: Frame, node: Node, source: Interval, target: Interval, *dynamic: Interval) -> Interval | None:
    place, certain = _slices(frame, node, target, dynamic)
    part = source.moved(lambda array: array.reshape(target.value[place].shape))
    if node.results:
        return _updated(frame, node, target, place, part).doubted(np.array(not certain))
    target.write(place, part)  # the shared output of an scf.forall
    return None


def _clamped(frame: Frame, source: Interval, indices: Sequence[Interval]) -> tuple[tuple[Array, ...], Array]:
    """Indices within range, and where they were not."""
    inside, overrun = [], np.array(False)
    for index, size in zip(indices, source.value.shape, strict=True):
        inside.append(np.minimum(np.maximum(index.value, 0), size - 1))
        if (moved := inside[-1] != index.value).any():
            frame.note_overrun(moved, size)
            overrun = overrun | moved
    return tuple(inside), overrun


def _extract(frame: Frame, _: Node, source: Interval, *indices: Interval) -> Interval:
    if not source.value.size:
        return undefined((), source.value.dtype)
    place, overrun = _clamped(frame, source, indices)
    found = source.moved(lambda array: array[place]).tidied().doubted(overrun)
    if not (unsure := sum((index.spread for index in indices), np.zeros(())) > 0).any():
        return found
    # Any element may be the one that is read.
    span = np.ptp(source.wide) * (JUMP if source.is_float else 1) + source.spread.max()
    return Interval(found.value, np.where(unsure, np.inf if np.isnan(span) else span, found.spread))


def _insert(frame: Frame, node: Node, element: Interval, target: Interval, *indices: Interval) -> Interval | None:
    place, overrun = _clamped(frame, target, indices)
    unsure = overrun | any(index.radius is not None for index in indices)
    place, element = tuple(index.item() for index in place), element.moved(lambda array: array.reshape(()))
    if node.results:
        return _updated(frame, node, target, place, element).doubted(unsure)
    if unsure.any():
        raise UndecidedError
    frame.store(target, place, element)
    return None


def _generated(frame: Frame, node: Node, shape: Sequence[int]) -> Interval:
    """The value that the node's region yields, for every index of `shape` at once."""
    (element,) = frame.run(node.blocks[0], [Interval(axis) for axis in np.indices(shape, sparse=True)])
    return element.moved(lambda array: np.broadcast_to(array, shape))


def _pad(frame: Frame, node: Node, source: Interval, *dynamic: Interval) -> Interval:
    margins = _merged([*node.attributes["static_low"], *node.attributes["static_high"]], dynamic)
    low, high = margins[: source.value.ndim], margins[source.value.ndim :]
    shape = [before + size + after for before, size, after in zip(low, source.value.shape, high, strict=True)]
    place = tuple(slice(before, before + size) for before, size in zip(low, source.value.shape, strict=True))
    return _written(_generated(frame, node, shape), place, source)


def _from_elements(_: Frame, node: Node, *elements: Interval) -> Interval:
    shape, dtype = node.types[0][:2]
    return joined(
        lambda arrays: np.array([array.reshape(()) for array in arrays], arrays[0].dtype if arrays else dtype).reshape(
            shape
        ),
        elements,
    )


def _splat(_: Frame, node: Node, source: Interval, *sizes: Interval) -> Interval:
    return source.moved(lambda array: np.broadcast_to(array, _shape(node, sizes)))


def _materialize(frame: Frame, node: Node, source: Interval, target: Interval) -> Interval | None:
    if node.results:
        return source
    frame.store(target, ..., source)
    return None


def _reinterpret(_: Frame, node: Node, source: Interval, *dynamic: Interval) -> Interval:
    (offset,), sizes, strides = _layout(node, dynamic)

    def view(array: Array) -> Array:
        memory = allocation_of(array).reshape(-1)
        steps = [stride * memory.itemsize for stride in strides]
        return np.ndarray(sizes, memory.dtype, memory.view(np.uint8), offset * memory.itemsize, steps)

    return source.moved(view)


def allocation_of(view: Any) -> Array:
    while view.base is not None:
        view = view.base
    return view


def window(array: Array, start: Sequence[int], shape: Sequence[int], steps: Array) -> Array:
    """A view that begins at `start`, and moves its index by a row of `steps` along each axis."""
    place: Any = (*(slice(index, None) for index in start), ...)
    corner = array[place]
    return as_strided(corner, shape, (steps @ np.array(array.strides, int)).tolist())


RULES: dict[str, Rule] = {
    "arith.constant": _constant,
    "arith.select": lambda _, __, *operands: select(*operands),
    "memref.get_global": _global,
    "memref.copy": _materialize,
    "memref.reinterpret_cast": _reinterpret,
    "memref.transpose": lambda _, node, source: source.moved(
        partial(np.transpose, axes=node.attributes["permutation"].plain_loops)
    ),
    "tensor.concat": lambda _, node, *parts: joined(partial(np.concatenate, axis=node.attributes["dim"]), parts),
    "tensor.generate": lambda frame, node, *sizes: _generated(frame, node, _shape(node, sizes)),
    "tensor.pad": _pad,
    "bufferization.materialize_in_destination": _materialize,
    "bufferization.to_tensor": lambda _, __, memref: memref.writable().tidied(),
    **dict.fromkeys(("bufferization.to_buffer", "bufferization.clone"), lambda _, __, source: source.writable()),
    **dict.fromkeys(
        ("tensor.empty", "bufferization.alloc_tensor", "memref.alloc", "memref.alloca", "ub.poison"), _unset
    ),
    **dict.fromkeys(("tensor.cast", "memref.cast", "memref.assume_alignment"), lambda _, __, source: source),
    **dict.fromkeys(("tensor.extract_slice", "memref.subview"), _extract_slice),
    **dict.fromkeys(("tensor.insert_slice", "tensor.parallel_insert_slice"), _insert_slice),
    **dict.fromkeys(("tensor.extract", "memref.load"), _extract),
    **dict.fromkeys(("tensor.insert", "memref.store"), _insert),
    "tensor.from_elements": _from_elements,
    "tensor.splat": _splat,
    **{
        f"{kind}.{op}": _reshape
        for kind in ("tensor", "memref")
        for op in ("reshape", "collapse_shape", "expand_shape")
    },
}
for _kind in ("tensor", "memref"):
    RULES[f"{_kind}.dim"] = lambda _, __, source, axis: Interval(np.array(source.value.shape)[axis.value])
    RULES[f"{_kind}.rank"] = lambda _, __, source: Interval(np.array(source.value.ndim))
