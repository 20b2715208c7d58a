"""The layers of neural networks, in linalg."""

import math

from mlir_rl.benchmarks.builder import Builder, Shape, Value, letters

NCHW, NHWC = "nchw", "nhwc"
NORM_EPSILON = 1e-5


def matmul(build: Builder, left: Value, right: Value, start: Value | None = None) -> Value:
    """Of two matrices, or of two batches of them. The product is added to `start`, if there is one."""
    shape = (*left.shape[:-1], right.shape[-1])
    return build.named("matmul" if len(shape) == 2 else "batch_matmul", [left, right], start or build.filled(shape))


def image_shape(layout: str, batch: int, channels: int, height: int, width: int) -> Shape:
    return (batch, channels, height, width) if layout == NCHW else (batch, height, width, channels)


def conv(build: Builder, layout: str, image: Value, filters: int, window: int, stride: int, dilation: int = 1) -> Value:
    """A convolution without padding, whose weights become the next argument."""
    channels = image.shape[1 if layout == NCHW else 3]
    shape = (filters, channels, window, window) if layout == NCHW else (window, window, channels, filters)
    weights = build.argument(*shape)
    output = build.filled(_windowed_shape(layout, image, filters, (window - 1) * dilation + 1, stride))
    op = "conv_2d_nchw_fchw" if layout == NCHW else "conv_2d_nhwc_hwcf"
    return build.named(op, [image, weights], output, _steps(stride, dilation))


def depthwise_conv(build: Builder, layout: str, image: Value, window: int, stride: int) -> Value:
    channels = image.shape[1 if layout == NCHW else 3]
    weights = build.argument(*image_shape(layout, 1, channels, window, window)[1:])
    output = build.filled(_windowed_shape(layout, image, channels, window, stride))
    return build.named(f"depthwise_conv_2d_{layout}_{layout[1:]}", [image, weights], output, _steps(stride))


def pool(build: Builder, layout: str, kind: str, image: Value, window: int, stride: int) -> Value:
    """`kind` is `max` or `sum`."""
    shape = _windowed_shape(layout, image, image.shape[1 if layout == NCHW else 3], window, stride)
    output = build.filled(shape, -float("inf") if kind == "max" else 0.0)
    return build.named(f"pooling_{layout}_{kind}", [image, build.empty((window, window))], output, _steps(stride))


def add(build: Builder, left: Value, right: Value) -> Value:
    return build.named("add", [left, right], build.empty(left.shape))


def relu(build: Builder, value: Value) -> Value:
    return build.map([value], f"arith.maximumf %a, {build.constant(0)}")


def gelu(build: Builder, value: Value) -> Value:
    scale, one, half = (build.constant(number) for number in (math.sqrt(0.5), 1, 0.5))
    steps = (f"arith.mulf %a, {scale}", "math.erf %t0", f"arith.addf %t1, {one}", f"arith.mulf %a, {half}")
    return build.map([value], *steps, "arith.mulf %t2, %t3")


def bias(build: Builder, value: Value, axis: int = -1) -> Value:
    """Add a vector, which becomes the next argument, along one axis."""
    axes, vector = letters(len(value.shape)), build.argument(value.shape[axis])
    return build.generic(
        f"{axes},{axes[axis]}->{axes}", [value, vector], build.empty(value.shape), ["arith.addf %a, %b"]
    )


def transpose(build: Builder, value: Value, *permutation: int) -> Value:
    axes, empty = letters(len(value.shape)), build.empty(tuple(value.shape[axis] for axis in permutation))
    return build.generic(f"{axes}->{''.join(axes[axis] for axis in permutation)}", [value], empty, [])


def row_sum(build: Builder, value: Value) -> Value:
    axes = letters(len(value.shape))
    return build.generic(f"{axes}->{axes[:-1]}", [value], build.filled(value.shape[:-1]), ["arith.addf %a, %out"])


def softmax(build: Builder, value: Value) -> Value:
    """Along the last axis."""
    operands = f"ins({value.name} : $T) outs({build.empty(value.shape).name} : $T)"
    return build.define(value.shape, f"linalg.softmax dimension({len(value.shape) - 1}) {operands} -> $T")


def layer_norm(build: Builder, value: Value) -> Value:
    """Along the last axis. The gain and the shift become the next arguments."""
    axes, rows, width = letters(len(value.shape)), value.shape[:-1], value.shape[-1]
    row, column = axes[:-1], axes[-1]
    gain, shift = build.argument(width), build.argument(width)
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


ACTIVATIONS = {"relu": relu, "gelu": gelu}


def _windowed_shape(layout: str, image: Value, channels: int, reach: int, stride: int) -> Shape:
    height, width = ((size - reach) // stride + 1 for size in (image.shape[2:] if layout == NCHW else image.shape[1:3]))
    return image_shape(layout, image.shape[0], channels, height, width)


def _steps(stride: int, dilation: int = 1) -> str:
    return f"{{strides = dense<{stride}> : tensor<2xi64>, dilations = dense<{dilation}> : tensor<2xi64>}} "
