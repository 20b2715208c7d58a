"""Programs of one operator. Each name spells out its sizes, so equal names mean equal programs."""

from mlir_rl.benchmarks import layers
from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.ir.builder import Builder, TensorValue


def finished(build: Builder, result: TensorValue, *name: object) -> Benchmark:
    suffix = [] if build.element == "f32" else [build.element]
    return Benchmark("_".join(map(str, [*name, *suffix])), build.text(result))


def matmul(rows: int, depth: int, columns: int, element: str = "f32", accumulate: bool = False) -> Benchmark:
    build = Builder(element)
    left, right = build.argument(rows, depth), build.argument(depth, columns)
    product = layers.matmul(build, left, right, build.argument(rows, columns) if accumulate else None)
    return finished(build, product, "matmul_add" if accumulate else "matmul", rows, depth, columns)


def batch_matmul(batch: int, rows: int, depth: int, columns: int) -> Benchmark:
    build = Builder()
    product = layers.matmul(build, build.argument(batch, rows, depth), build.argument(batch, depth, columns))
    return finished(build, product, "batch_matmul", batch, rows, depth, columns)


def conv(
    layout: str, batch: int, channels: int, size: int, filters: int, window: int, stride: int, element: str = "f32"
) -> Benchmark:
    """`size` is the input's height and width, padding included."""
    build = Builder(element)
    result = layers.conv(build, layout, _image(build, layout, batch, channels, size), filters, window, stride)
    return finished(build, result, "conv_2d", layout, batch, channels, size, filters, f"k{window}s{stride}")


def depthwise_conv(layout: str, batch: int, channels: int, size: int, window: int, stride: int) -> Benchmark:
    build = Builder()
    result = layers.depthwise_conv(build, layout, _image(build, layout, batch, channels, size), window, stride)
    return finished(build, result, "depthwise_conv_2d", layout, batch, channels, size, f"k{window}s{stride}")


def pooling(layout: str, kind: str, batch: int, channels: int, size: int, window: int, stride: int) -> Benchmark:
    build = Builder()
    result = layers.pool(build, layout, kind, _image(build, layout, batch, channels, size), window, stride)
    return finished(build, result, "pooling", layout, kind, batch, channels, size, f"k{window}s{stride}")


def add(*shape: int) -> Benchmark:
    build = Builder()
    return finished(build, layers.add(build, build.argument(*shape), build.argument(*shape)), "add", *shape)


def relu(*shape: int) -> Benchmark:
    build = Builder()
    return finished(build, layers.relu(build, build.argument(*shape)), "relu", *shape)


def dense(activation: str, rows: int, depth: int, columns: int) -> Benchmark:
    """A matmul, a bias and an activation."""
    build = Builder()
    product = layers.matmul(build, build.argument(rows, depth), build.argument(depth, columns))
    result = layers.ACTIVATIONS[activation](build, layers.bias(build, product))
    return finished(build, result, "dense", activation, rows, depth, columns)


def softmax(*shape: int) -> Benchmark:
    build = Builder()
    return finished(build, layers.softmax(build, build.argument(*shape)), "softmax", *shape)


def layer_norm(*shape: int) -> Benchmark:
    build = Builder()
    return finished(build, layers.layer_norm(build, build.argument(*shape)), "layer_norm", *shape)


def transpose(rows: int, columns: int) -> Benchmark:
    build = Builder()
    return finished(build, layers.transpose(build, build.argument(rows, columns), 1, 0), "transpose", rows, columns)


def row_sum(*shape: int) -> Benchmark:
    build = Builder()
    return finished(build, layers.row_sum(build, build.argument(*shape)), "row_sum", *shape)


def _image(build: Builder, layout: str, batch: int, channels: int, size: int) -> TensorValue:
    return build.argument(*layers.image_shape(layout, batch, channels, size, size))
