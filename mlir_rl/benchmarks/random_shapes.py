"""Operators, blocks and primitives at random sizes. Each maker also gives the extents of its longest loop nest."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from random import Random

from mlir_rl.benchmarks import layers, operators, primitives
from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.benchmarks.layers import NCHW, NHWC, image_shape
from mlir_rl.benchmarks.operators import finished
from mlir_rl.benchmarks.primitive_suite import TRANSPOSABLE, UNARIES, named
from mlir_rl.ir.builder import Builder, TensorValue, letters

Extents = tuple[int, ...]
_Drawn = tuple[Extents, Callable[[], Benchmark]]
_LARGE_SHARE = 0.15
"""Large programs need other schedules, but their roots take seconds."""


def random_benchmarks(seed: int) -> Iterator[tuple[Extents, Benchmark]]:
    random = Random(seed)
    while True:
        maker, _, least, most = random.choices(_MAKERS, [weight for _, weight, _, _ in _MAKERS])[0]
        if most > 1e8:
            least, most = (most / 8, most) if random.random() < _LARGE_SHARE else (least, most / 8)
        extents, make = maker(random)
        while not least <= math.prod(extents) <= most:
            extents, make = maker(random)
        yield extents, make()


def _size(random: Random, least: int, most: int) -> int:
    """Even on a log scale, and mostly as round as real sizes are."""
    size = round(math.exp(random.uniform(math.log(least), math.log(most))))
    unit = min(random.choice((1, 1, 8, 16, 32, 64, 128, 4096)), 1 << size.bit_length() - 1)
    return size // unit * unit


def _element(random: Random) -> str:
    return "f64" if random.random() < 0.1 else "f32"


def _matmul(random: Random) -> _Drawn:
    sizes = [_size(random, 24, 4096) for _ in range(3)]
    if random.random() < 0.2:
        sizes[random.choice((0, 0, 1, 2))] = _size(random, 1, 16)
    rows, depth, columns = sizes
    return tuple(sizes), partial(operators.matmul, rows, depth, columns, _element(random), random.random() < 0.15)


def _dense(random: Random) -> _Drawn:
    rows, depth, columns = _size(random, 1, 1024), _size(random, 32, 4096), _size(random, 32, 4096)
    build, epilogue = Builder(has_weights=random.random() < 0.6), _epilogue(random)

    def make() -> Benchmark:
        product = layers.matmul(build, build.argument(rows, depth), build.parameter(depth, columns))
        return _ended(build, product, epilogue, -1, "matmul", rows, depth, columns)

    return (rows, depth, columns), make


def _batch_matmul(random: Random) -> _Drawn:
    sizes = (random.randint(2, 24), *(_size(random, 16, 640) for _ in range(3)))
    return sizes, partial(operators.batch_matmul, *sizes)


def _windowed(random: Random, kind: str) -> _Drawn:
    layout, batch = random.choice((NCHW, NCHW, NHWC)), random.choice((1, 1, 1, 2, 4, 8, 16))
    size = random.choice((7, 14, 28, 56, 112, random.randint(5, 128), _size(random, 6, 224)))
    channels, filters = _size(random, 16, 1024), _size(random, 16, 1024) if kind == "conv" else 1
    window = random.choice({"conv": (1, 1, 1, 3, 3, 3, 3, 5), "depthwise": (3, 3, 3, 5, 7)}.get(kind, (2, 3, 3)))
    stride = random.choice((1, 1, 1, 2) if kind in ("conv", "depthwise") else (1, 2, 2, 2))
    if kind == "conv" and random.random() < 0.1:
        channels, window, stride = random.choice((1, 3, 3, 4)), random.choice((3, 5, 7)), random.choice((1, 2, 2))
    in_network = random.random() < 0.45
    padded, spare = in_network and window % 2 and random.random() < 0.8, random.randrange(stride)
    build = Builder("f32" if in_network else _element(random), has_weights=in_network)
    epilogue = _epilogue(random) if in_network and kind in ("conv", "depthwise") else ()

    def make() -> Benchmark:
        side = (size - 1) * stride + spare + (1 if padded else window)
        image = build.argument(*image_shape(layout, batch, channels, side, side))
        if padded and window > 1:
            margins = image_shape(layout, 0, 0, window // 2, window // 2)
            image = build.padded(image, margins, -math.inf if kind == "max" else 0.0)
        if kind == "conv":
            result = layers.conv(build, layout, image, filters, window, stride)
        elif kind == "depthwise":
            result = layers.depthwise_conv(build, layout, image, window, stride)
        else:
            result = layers.pool(build, layout, kind, image, window, stride)
        name = (kind, *["padded"] * bool(padded), layout, batch, channels, side, filters, f"k{window}s{stride}")
        return _ended(build, result, epilogue, 1 if layout == NCHW else 3, *name)

    return (batch, channels, filters, size, size, window, window), make


def _epilogue(random: Random) -> tuple[str, ...]:
    activations = [random.choice(("relu", *layers.ACTIVATIONS))] * (random.random() < 0.75)
    return (random.choice(("bias", "bias", "bias", "norm")), *["add"] * (random.random() < 0.2), *activations)


def _ended(build: Builder, value: TensorValue, epilogue: tuple[str, ...], axis: int, *name: object) -> Benchmark:
    for step in epilogue:
        if step in ("bias", "norm"):
            value = (layers.bias if step == "bias" else layers.scale_and_shift)(build, value, axis)
        elif step == "add":
            value = layers.add(build, value, build.argument(*value.shape))
        else:
            value = layers.ACTIVATIONS[step](build, value)
    return finished(build, value, *name, *epilogue)


def _shape(random: Random, least_rank: int = 1) -> Extents:
    return (*(_size(random, 2, 1024) for _ in range(random.randint(least_rank, 4) - 1)), _size(random, 7, 4096))


def _elementwise(random: Random) -> _Drawn:
    shape, build = _shape(random), Builder(_element(random))
    steps = random.choice((("add",), ("add",), ("relu",), ("relu",), ("gelu",), _epilogue(random)))
    axis = random.choice((-1, min(1, len(shape) - 1)))
    return shape, lambda: _ended(build, build.argument(*shape), steps, axis, "map", *shape, f"axis{axis % len(shape)}")


def _rows(random: Random) -> _Drawn:
    shape = (*(_size(random, 2, 4096) for _ in range(random.randint(1, 2))), _size(random, 32, 4096))
    return shape, partial(random.choice((operators.softmax, operators.layer_norm)), *shape)


def _reduction(random: Random) -> _Drawn:
    shape, build = _shape(random, 2), Builder(_element(random))
    axes = letters(len(shape))
    kept = random.choice((axes[:-1], axes[:-1], axes[1:], axes[: len(axes) // 2]))
    output = tuple(shape[axes.index(axis)] for axis in kept)

    def make() -> Benchmark:
        total = build.generic(
            f"{axes}->{kept}", [build.argument(*shape)], build.filled(output), ["arith.addf %a, %out"]
        )
        return finished(build, total, "sum", *shape, "to", kept)

    return shape, make


def _transpose(random: Random) -> _Drawn:
    shape, build = random.choice(((_size(random, 32, 4096), _size(random, 32, 4096)), _shape(random, 2))), Builder()
    order = list(range(len(shape)))
    while order == sorted(order):
        random.shuffle(order)
    name = ("permute", *shape, "to", "".join(map(str, order)))
    return shape, lambda: finished(build, layers.transpose(build, build.argument(*shape), *order), *name)


def _attention(random: Random) -> _Drawn:
    heads, tokens, size, build = random.randint(1, 16), _size(random, 16, 512), _size(random, 32, 128), Builder()

    def make() -> Benchmark:
        result = layers.attention(build, *(build.argument(heads, tokens, size) for _ in range(3)))
        return finished(build, result, "attention", heads, tokens, size)

    return (heads, tokens, tokens, size), make


def _contraction(random: Random) -> _Drawn:
    """Each loop is in two of the three operands, or in all, and each operand has its own order."""
    count, build = random.randint(3, 9), Builder(random.choice(("f32", "f32", "f64")))
    sizes = {axis: _size(random, 2, 2 ** (3 + 18 // count)) for axis in letters(count)}
    absent = dict(zip(sizes, [0, 1, 2, *(random.randrange(4) for _ in range(count - 3))], strict=True))
    terms = ["".join(a for a in random.sample(list(sizes), count) if absent[a] != operand) for operand in range(3)]
    left, right, output = (tuple(sizes[axis] for axis in term) for term in terms)

    def make() -> Benchmark:
        inputs = [build.argument(*left), build.argument(*right)]
        product = build.product("{},{}->{}".format(*terms), inputs, build.filled(output))
        return finished(build, product, "contraction", *terms, *sizes.values())

    return tuple(sizes.values()) if max(map(math.prod, (left, right, output))) < 4e6 else (0,), make


def _primitive(random: Random) -> _Drawn:
    if random.random() < 0.4:
        sizes = tuple(_size(random, 4, 256) for _ in range(random.randint(3, 4)))
        return sizes, partial(named, primitives.gemm if len(sizes) == 3 else primitives.brgemm, *sizes)
    sizes, unary = (_size(random, 16, 2048), _size(random, 16, 2048)), random.choice(UNARIES)
    flags = {"transposed": True} if unary in TRANSPOSABLE and random.random() < 0.5 else {}
    return sizes, partial(named, unary, *sizes, **flags)


# (maker, how often, least and most iterations)
_MAKERS: list[tuple[Callable[[Random], _Drawn], int, float, float]] = [
    (_matmul, 14, 2e5, 1.3e9),
    (_dense, 8, 2e5, 8e8),
    (_batch_matmul, 5, 5e5, 4e8),
    (partial(_windowed, kind="conv"), 28, 2e6, 1e9),
    (partial(_windowed, kind="depthwise"), 7, 3e5, 5e7),
    (partial(_windowed, kind="max"), 5, 3e5, 3e7),
    (partial(_windowed, kind="sum"), 1, 3e5, 2e7),
    (_elementwise, 6, 3e2, 4e6),
    (_rows, 7, 1e4, 3e6),
    (_reduction, 3, 1e4, 6e6),
    (_transpose, 3, 1e4, 3e6),
    (_attention, 2, 5e5, 3e7),
    (_contraction, 7, 3e5, 1e8),
    (_primitive, 4, 1e3, 1e7),
]
