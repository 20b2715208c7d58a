"""The built-in blocks: short chains of ops from neural networks, and deep contractions like lattice QCD's."""

import math
from collections.abc import Iterator
from itertools import product

from mlir_rl.benchmarks import layers, operators
from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.benchmarks.layers import NCHW, image_shape
from mlir_rl.benchmarks.operator_suite import ATTENTION, CONVOLUTIONS, DEPTHWISE, LAYOUTS, LINEAR, RESOLUTIONS, TOKENS
from mlir_rl.benchmarks.operators import finished
from mlir_rl.benchmarks.splits import Sized, Splits, dealt, sample
from mlir_rl.ir.builder import Builder, TensorValue

_WIDTHS = (96, 128, 192, 256, 384, 512, 640, 1024, 1280)
# t is time and x, y are sites; a to f are colours; i to n are spins; p, q are sources or momenta.
_CONTRACTIONS = {
    "meson": ["txiajb,jk,txkblap->tilp"],
    "baryon": ["abc,txiap,txjbq,txkc->txijkpq"],
    "propagator": ["txiajb,txjbkc->txiakc", "txiakc,txkclap->tilp"],
    "diquark": ["txiajd,txkbje,abc->txikcde"],
    "two_nucleon": ["txpiajb,tyqjbkc,xy->tpqiakc"],
    "three_point": ["txiajbp,jk,txkblcq,lm->tpqiamc"],
}


def block_suite() -> Splits:
    return dealt(
        sample(_linears(), 32, 1e6, 60e6),
        sample(_feed_forwards(), 8, 2e6, 60e6),
        sample(_convolutions(), 40, 2e6, 70e6),
        sample(_depthwise_convolutions(), 16, 1e6, 20e6),
        sample(_attentions(), 16, 2e6, 60e6),
        sample(_softmaxes(), 16, 1e5, 3e6),
        sample(_layer_norms(), 16, 2e5, 3e6),
        sample(_contractions(), 24, 1e6, 60e6),
    )


def _linears() -> Iterator[Sized]:
    for activation, tokens, (depth, columns) in product(("relu", "gelu", "silu"), TOKENS, LINEAR):
        build = Builder(has_weights=True)
        result = layers.ACTIVATIONS[activation](build, layers.linear(build, build.argument(tokens, depth), columns))
        yield tokens * depth * columns, finished(build, result, "linear", activation, tokens, depth, columns)


def _feed_forwards() -> Iterator[Sized]:
    for tokens, width in product(TOKENS, _WIDTHS):
        build = Builder(has_weights=True)
        value = build.argument(tokens, width)
        result = layers.linear(build, layers.gelu(build, layers.linear(build, value, 4 * width)), width)
        yield 8 * tokens * width**2, finished(build, layers.add(build, value, result), "feed_forward", tokens, width)


def _convolutions() -> Iterator[Sized]:
    for layout, resolution, (channels, filters, window, stride, scale) in product(LAYOUTS, RESOLUTIONS, CONVOLUTIONS):
        build, size = Builder(has_weights=True), resolution // scale
        image = build.argument(*image_shape(layout, 1, channels, *[size * stride + window - 1] * 2))
        result = _normalized(build, layout, layers.conv(build, layout, image, filters, window, stride))
        if has_shortcut := channels == filters:
            result = layers.add(build, result, build.argument(*result.shape))
        name = ("conv_norm_add_relu" if has_shortcut else "conv_norm_relu", layout, channels, size, filters)
        benchmark = finished(build, layers.relu(build, result), *name, f"k{window}s{stride}")
        yield size**2 * channels * filters * window**2, benchmark


def _depthwise_convolutions() -> Iterator[Sized]:
    for layout, resolution, (channels, window, stride, scale) in product(LAYOUTS, RESOLUTIONS, DEPTHWISE):
        build, size = Builder(has_weights=True), resolution // scale
        image = build.argument(*image_shape(layout, 1, channels, *[size * stride + window - 1] * 2))
        result = _normalized(build, layout, layers.depthwise_conv(build, layout, image, window, stride))
        name = ("depthwise_norm_relu6", layout, channels, size, f"k{window}s{stride}")
        yield size**2 * channels * window**2, finished(build, layers.relu6(build, result), *name)


def _normalized(build: Builder, layout: str, image: TensorValue) -> TensorValue:
    return layers.scale_and_shift(build, image, 1 if layout == NCHW else 3)


def _attentions() -> Iterator[Sized]:
    for tokens, (heads, size) in product(TOKENS, ATTENTION):
        build = Builder()
        result = layers.attention(build, *(build.argument(heads, tokens, size) for _ in range(3)))
        yield 2 * heads * tokens**2 * size, finished(build, result, "attention", heads, tokens, size)


def _softmaxes() -> Iterator[Sized]:
    for tokens, (heads, _) in product(TOKENS, ATTENTION):
        yield heads * tokens**2, operators.softmax(heads, tokens, tokens)


def _layer_norms() -> Iterator[Sized]:
    for batch, tokens, width in product((2, 8), TOKENS, _WIDTHS):
        yield batch * tokens * width, operators.layer_norm(batch, tokens, width)


def _contractions() -> Iterator[Sized]:
    for (kind, terms), times, sites, sources in product(
        _CONTRACTIONS.items(), (4, 8, 16), (8, 27, 64, 216), (2, 4, 12)
    ):
        sizes = {"t": times, **dict.fromkeys("xy", sites), **dict.fromkeys("pq", sources)}
        sizes |= dict.fromkeys("abcdef", 3) | dict.fromkeys("ijklmn", 4)
        has_sources = "p" in "".join(terms)
        name = "_".join(map(str, [kind, times, sites, *[sources] * has_sources, "f64"]))
        iterations = sum(math.prod(sizes[letter] for letter in set(term) & sizes.keys()) for term in terms)
        yield iterations, Benchmark(name, _contraction(terms, sizes))


def _contraction(terms: list[str], sizes: dict[str, int]) -> str:
    """Each term's result is the first operand of the next. Results are written to arguments."""
    build, carried = Builder("f64", "memref"), list[TensorValue]()
    for term in terms:
        operands = term.replace("->", ",").split(",")[len(carried) :]
        *inputs, output = (build.argument(*(sizes[letter] for letter in operand)) for operand in operands)
        carried = [build.product(term, [*carried, *inputs], build.fill(output))]
    return build.text()
