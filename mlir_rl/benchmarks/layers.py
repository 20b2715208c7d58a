"""The layers of neural networks, in linalg."""

from mlir_rl.benchmarks.builder import Builder, Shape, Value

NCHW, NHWC = "nchw", "nhwc"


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


def _windowed_shape(layout: str, image: Value, channels: int, reach: int, stride: int) -> Shape:
    height, width = ((size - reach) // stride + 1 for size in (image.shape[2:] if layout == NCHW else image.shape[1:3]))
    return image_shape(layout, image.shape[0], channels, height, width)


def _steps(stride: int, dilation: int = 1) -> str:
    return f"{{strides = dense<{stride}> : tensor<2xi64>, dilations = dense<{dilation}> : tensor<2xi64>}} "
