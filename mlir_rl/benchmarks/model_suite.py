"""Whole networks at batch 1, as an importer leaves them: in NCHW, with batch norm folded and weights unset."""

from collections.abc import Callable

from mlir_rl.benchmarks import layers
from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.benchmarks.layers import NCHW
from mlir_rl.benchmarks.operators import finished
from mlir_rl.benchmarks.splits import Splits
from mlir_rl.ir.builder import Builder, TensorValue

_CLASSES = 1000
# (image resolution, tokens). The eval split has the sizes that these networks are known at.
_SIZES = {"train": (64, 32), "validation": (96, 64), "eval": (224, 128)}
RESNET_CHANNELS = (64, 64, 128, 128, 256, 256, 512, 512)
# (channels, repeats)
VGG_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))
# (expansion, channels, repeats, stride)
MOBILENET_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def model_suite() -> Splits:
    return {
        split: [*(_classifier(network, resolution) for network in (resnet18, mobilenet_v2, vgg16)), _encoder(tokens)]
        for split, (resolution, tokens) in _SIZES.items()
    }


def resnet18(build: Builder, image: TensorValue) -> TensorValue:
    image = layers.relu(build, _conv(build, image, 64, 7, 2))
    image = layers.pool(build, NCHW, "max", _padded(build, image, 3, -float("inf")), 3, 2)
    for channels in RESNET_CHANNELS:
        stride = channels // image.shape[1]
        branch = _conv(build, layers.relu(build, _conv(build, image, channels, 3, stride)), channels, 3)
        shortcut = image if stride == 1 else _conv(build, image, channels, 1, stride)
        image = layers.relu(build, layers.add(build, branch, shortcut))
    return layers.linear(build, _mean_of_pixels(build, image), _CLASSES)


def mobilenet_v2(build: Builder, image: TensorValue) -> TensorValue:
    image = layers.relu6(build, _conv(build, image, 32, 3, 2))
    for expansion, channels, repeats, first_stride in MOBILENET_STAGES:
        for stride in (first_stride, *[1] * (repeats - 1)):
            wide = image if expansion == 1 else layers.relu6(build, _conv(build, image, expansion * image.shape[1], 1))
            wide = layers.bias(build, layers.depthwise_conv(build, NCHW, _padded(build, wide, 3), 3, stride), 1)
            narrow = _conv(build, layers.relu6(build, wide), channels, 1)
            image = layers.add(build, image, narrow) if narrow.shape == image.shape else narrow
    return layers.linear(build, _mean_of_pixels(build, layers.relu6(build, _conv(build, image, 1280, 1))), _CLASSES)


def vgg16(build: Builder, image: TensorValue) -> TensorValue:
    for channels, repeats in VGG_STAGES:
        for _ in range(repeats):
            image = layers.relu(build, _conv(build, image, channels, 3))
        image = layers.pool(build, NCHW, "max", image, 2, 2)
    features = build.reshaped(image, 1, image.shape[1] * image.shape[2] * image.shape[3])
    for _ in range(2):
        features = layers.relu(build, layers.linear(build, features, 4096))
    return layers.linear(build, features, _CLASSES)


def encoder_layer(build: Builder, value: TensorValue, heads: int) -> TensorValue:
    tokens, width = value.shape
    projections = (build.reshaped(layers.linear(build, value, width), tokens, heads, width // heads) for _ in range(3))
    mixed = layers.attention(build, *(layers.transpose(build, each, 1, 0, 2) for each in projections))
    mixed = layers.linear(build, build.reshaped(layers.transpose(build, mixed, 1, 0, 2), tokens, width), width)
    value = layers.layer_norm(build, layers.add(build, value, mixed))
    wide = layers.relu(build, layers.linear(build, value, 4 * width))
    return layers.layer_norm(build, layers.add(build, value, layers.linear(build, wide, width)))


def _classifier(network: Callable[[Builder, TensorValue], TensorValue], resolution: int) -> Benchmark:
    build = Builder(has_weights=True)
    return finished(build, network(build, build.argument(1, 3, resolution, resolution)), network.__name__, resolution)


def _encoder(tokens: int) -> Benchmark:
    build = Builder(has_weights=True)
    return finished(build, encoder_layer(build, build.argument(tokens, 512), heads=8), "encoder_layer", tokens)


def _conv(build: Builder, image: TensorValue, filters: int, window: int, stride: int = 1) -> TensorValue:
    return layers.bias(build, layers.conv(build, NCHW, _padded(build, image, window), filters, window, stride), 1)


def _padded(build: Builder, image: TensorValue, window: int, number: float = 0.0) -> TensorValue:
    return build.padded(image, (0, 0, window // 2, window // 2), number)


def _mean_of_pixels(build: Builder, image: TensorValue) -> TensorValue:
    total = build.generic("nchw->nc", [image], build.filled(image.shape[:2]), ["arith.addf %a, %out"])
    return build.map([total], f"arith.mulf %a, {build.constant(1 / (image.shape[2] * image.shape[3]))}")
