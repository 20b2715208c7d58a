"""The layers of neural networks, in linalg."""

import math

from mlir_rl.ir.builder import Builder, Shape, TensorValue, letters

NCHW, NHWC = "nchw", "nhwc"
NORM_EPSILON = 1e-5


def matmul(build: Builder, left: TensorValue, right: TensorValue, start: TensorValue | None = None) -> TensorValue:
    """Of two matrices, or of two batches of them. The product is added to `start`, if there is one."""
    shape = (*left.shape[:-1], right.shape[-1])
    return build.named("matmul" if len(shape) == 2 else "batch_matmul", [left, right], start or build.filled(shape))


def image_shape(layout: str, batch: int, channels: int, height: int, width: int) -> Shape:
    return (batch, channels, height, width) if layout == NCHW else (batch, height, width, channels)


def conv(
    build: Builder, layout: str, image: TensorValue, filters: int, window: int, stride: int, dilation: int = 1
) -> TensorValue:
    """A convolution without padding."""
    channels = image.shape[1 if layout == NCHW else 3]
    shape = (filters, channels, window, window) if layout == NCHW else (window, window, channels, filters)
    weights = build.parameter(*shape)
    output = build.filled(_windowed_shape(layout, image, filters, (window - 1) * dilation + 1, stride))
    op = "conv_2d_nchw_fchw" if layout == NCHW else "conv_2d_nhwc_hwcf"
    return build.named(op, [image, weights], output, _steps(stride, dilation))


def depthwise_conv(build: Builder, layout: str, image: TensorValue, window: int, stride: int) -> TensorValue:
    channels = image.shape[1 if layout == NCHW else 3]
    weights = build.parameter(*image_shape(layout, 1, channels, window, window)[1:])
    output = build.filled(_windowed_shape(layout, image, channels, window, stride))
    return build.named(f"depthwise_conv_2d_{layout}_{layout[1:]}", [image, weights], output, _steps(stride))


def pool(build: Builder, layout: str, kind: str, image: TensorValue, window: int, stride: int) -> TensorValue:
    """`kind` is `max` or `sum`."""
    shape = _windowed_shape(layout, image, image.shape[1 if layout == NCHW else 3], window, stride)
    output = build.filled(shape, -float("inf") if kind == "max" else 0.0)
    return build.named(f"pooling_{layout}_{kind}", [image, build.empty((window, window))], output, _steps(stride))


def add(build: Builder, left: TensorValue, right: TensorValue) -> TensorValue:
    return build.named("add", [left, right], build.empty(left.shape))


def relu(build: Builder, value: TensorValue) -> TensorValue:
    return build.map([value], f"arith.maximumf %a, {build.constant(0)}")


def relu6(build: Builder, value: TensorValue) -> TensorValue:
    return build.map([value], f"arith.maximumf %a, {build.constant(0)}", f"arith.minimumf %t0, {build.constant(6)}")


def silu(build: Builder, value: TensorValue) -> TensorValue:
    return build.map(
        [value], "arith.negf %a", "math.exp %t0", f"arith.addf %t1, {build.constant(1)}", "arith.divf %a, %t2"
    )


def gelu(build: Builder, value: TensorValue) -> TensorValue:
    scale, one, half = (build.constant(number) for number in (math.sqrt(0.5), 1, 0.5))
    steps = (f"arith.mulf %a, {scale}", "math.erf %t0", f"arith.addf %t1, {one}", f"arith.mulf %a, {half}")
    return build.map([value], *steps, "arith.mulf %t2, %t3")


def bias(build: Builder, value: TensorValue, axis: int = -1) -> TensorValue:
    """Add a learned vector along one axis."""
    axes, vector = letters(len(value.shape)), build.parameter(value.shape[axis])
    return build.generic(
        f"{axes},{axes[axis]}->{axes}", [value, vector], build.empty(value.shape), ["arith.addf %a, %b"]
    )


def transpose(build: Builder, value: TensorValue, *permutation: int) -> TensorValue:
    axes, empty = letters(len(value.shape)), build.empty(tuple(value.shape[axis] for axis in permutation))
    return build.generic(f"{axes}->{''.join(axes[axis] for axis in permutation)}", [value], empty, [])


def row_sum(build: Builder, value: TensorValue) -> TensorValue:
    axes = letters(len(value.shape))
    return build.generic(f"{axes}->{axes[:-1]}", [value], build.filled(value.shape[:-1]), ["arith.addf %a, %out"])


def softmax(build: Builder, value: TensorValue) -> TensorValue:
    """Along the last axis."""
    operands = f"ins({value.name} : $T) outs({build.empty(value.shape).name} : $T)"
    return build.define(value.shape, f"linalg.softmax dimension({len(value.shape) - 1}) {operands} -> $T")


def layer_norm(build: Builder, value: TensorValue) -> TensorValue:
    """Along the last axis."""
    axes, rows, width = letters(len(value.shape)), value.shape[:-1], value.shape[-1]
    row, column = axes[:-1], axes[-1]
    gain, shift = build.parameter(width), build.parameter(width)
    share, epsilon = build.constant(1 / width), build.constant(NORM_EPSILON)
    mean = build.map([row_sum(build, value)], f"arith.mulf %a, {share}")
    squared = ["arith.subf %a, %b", "arith.mulf %t0, %t0", "arith.addf %t1, %out"]
    squares = build.generic(f"{axes},{row}->{row}", [value, mean], build.filled(rows), squared)
    scale = build.map([squares], f"arith.mulf %a, {share}", f"arith.addf %t0, {epsilon}", "math.rsqrt %t1")
    return build.generic(
        f"{axes},{row},{row},{column},{column}->{axes}",
        [value, mean, scale, gain, shift],
        build.empty(value.shape),
        ["arith.subf %a, %b", "arith.mulf %t0, %c", "arith.mulf %t1, %d", "arith.addf %t2, %e"],
    )


def scale_and_shift(build: Builder, value: TensorValue, axis: int) -> TensorValue:
    """Batch norm, as it is at inference."""
    axes, factors = letters(len(value.shape)), [build.parameter(value.shape[axis]) for _ in range(2)]
    body = ["arith.mulf %a, %b", "arith.addf %t0, %c"]
    return build.generic(f"{axes},{axes[axis]},{axes[axis]}->{axes}", [value, *factors], build.empty(value.shape), body)


def linear(build: Builder, value: TensorValue, columns: int) -> TensorValue:
    return bias(build, matmul(build, value, build.parameter(value.shape[1], columns)))


def attention(build: Builder, query: TensorValue, key: TensorValue, value: TensorValue) -> TensorValue:
    """On operands of `heads x tokens x size`."""
    heads, tokens, size = query.shape
    scores = build.product("hqd,hkd->hqk", [query, key], build.filled((heads, tokens, key.shape[1])))
    lowest, zeros = (build.splat((heads, tokens), number) for number in (-math.inf, 0))
    peak = build.generic("hqk->hq", [scores], lowest, ["arith.maximumf %a, %out"])
    steps = ["arith.subf %a, %b", f"arith.mulf %t0, {build.constant(size**-0.5)}", "math.exp %t1"]
    powers = build.generic("hqk,hq->hqk", [scores, peak], build.empty(scores.shape), steps)
    total = build.generic("hqk->hq", [powers], zeros, ["arith.addf %a, %out"])
    shares = build.generic("hqk,hq->hqk", [powers, total], build.empty(scores.shape), ["arith.divf %a, %b"])
    return matmul(build, shares, value)


ACTIVATIONS = {"relu": relu, "relu6": relu6, "gelu": gelu, "silu": silu}


def _windowed_shape(layout: str, image: TensorValue, channels: int, reach: int, stride: int) -> Shape:
    height, width = ((size - reach) // stride + 1 for size in (image.shape[2:] if layout == NCHW else image.shape[1:3]))
    return image_shape(layout, image.shape[0], channels, height, width)


def _steps(stride: int, dilation: int = 1) -> str:
    return f"{{strides = dense<{stride}> : tensor<2xi64>, dilations = dense<{dilation}> : tensor<2xi64>}} "
