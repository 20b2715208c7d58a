"""The built-in operators: layers of well-known networks, at the batch sizes and resolutions that those run at."""

from collections.abc import Iterator
from itertools import product

from mlir_rl.benchmarks import operators
from mlir_rl.benchmarks.layers import NCHW, NHWC, image_shape
from mlir_rl.benchmarks.splits import Sized, Splits, dealt, sample

LAYOUTS = (NCHW, NHWC)
RESOLUTIONS = (96, 128, 160, 192, 224, 256)
TOKENS = (16, 32, 50, 64, 77, 100, 128, 145, 196, 256, 384, 512)

# (inputs, outputs): BERT tiny to base, DeiT, Swin, GPT-2, DLRM and classifier heads.
LINEAR = (
    *((width, factor * width) for width in (96, 128, 192, 256, 384, 512, 768) for factor in (1, 3, 4)),
    *((4 * width, width) for width in (96, 128, 192, 256, 384, 512, 768)),
    *((512, 256), (256, 64), (479, 1024), (1024, 512), (512, 1000), (1280, 1000), (2048, 1000), (784, 300)),
)
# (heads, size of a head)
ATTENTION = ((2, 64), (3, 64), (4, 32), (4, 64), (6, 64), (8, 32), (8, 64), (8, 40), (12, 64), (16, 64), (16, 80))
# (input channels, filters, window, stride, input resolution over output size)
CONVOLUTIONS = (
    *((3, 64, 7, 2, 2), (3, 32, 3, 2, 2), (3, 16, 3, 2, 2), (3, 64, 3, 1, 1), (32, 64, 3, 1, 2)),  # stems
    *((64 << n, 64 << n, 3, 1, 4 << n) for n in range(4)),  # ResNet
    *((64 << n, 128 << n, window, 2, 8 << n) for n in range(3) for window in (1, 3)),
    *((64 << n, 256 << n, 1, 1, 4 << n) for n in range(4)),
    *((256 << n, 64 << n, 1, 1, 4 << n) for n in range(4)),
    *(
        (16, 96, 1, 1, 2),
        (144, 24, 1, 1, 4),
        (32, 192, 1, 1, 8),
        (384, 96, 1, 1, 16),
        (160, 960, 1, 1, 32),
    ),  # MobileNet
    *((128, 32, 3, 1, 4), (128, 32, 3, 1, 8), (128, 32, 3, 1, 16), (16, 64, 3, 1, 4)),  # DenseNet, SqueezeNet
    *((16, 32, 5, 1, 8), (48, 64, 5, 1, 8), (96, 208, 3, 1, 16), (32, 64, 3, 2, 4)),  # Inception, YOLO
)
# (channels, window, stride, input resolution over output size): MobileNet, EfficientNet, ConvNeXt
DEPTHWISE = (
    *((32, 3, 1, 2), (96, 3, 2, 4), (144, 3, 1, 4), (144, 5, 2, 8), (192, 3, 1, 8), (240, 5, 1, 8)),
    *((384, 3, 1, 16), (576, 3, 2, 32), (672, 5, 1, 16), (960, 3, 1, 32), (96, 7, 1, 4), (384, 7, 1, 16)),
)
# (kind, channels, window, stride, input resolution over output size)
_POOLING = (
    *(("max", 64, 3, 2, 4), ("max", 64, 2, 2, 2), ("max", 128, 2, 2, 4), ("max", 256, 2, 2, 8), ("max", 192, 3, 2, 8)),
    *(("max", 480, 3, 1, 16), ("sum", 128, 2, 2, 8), ("sum", 256, 3, 1, 8), ("sum", 768, 3, 1, 16)),
)
# (channels, input resolution over size)
_ACTIVATIONS = ((64, 2), (96, 2), (64, 4), (256, 4), (144, 4), (512, 8), (1024, 16), (2048, 32))


def operator_suite() -> Splits:
    """Of sizes at which a root takes from about 1 to 200 ms."""
    return dealt(
        sample(_matmuls(), 90, 1e6, 60e6),
        sample(_batch_matmuls(), 40, 1e6, 60e6),
        sample(_convolutions(), 120, 2e6, 70e6),
        sample(_depthwise_convolutions(), 36, 1.5e6, 20e6),
        sample(_poolings(), 32, 1.5e6, 6e6),
        sample(_elementwise(), 32, 1.5e6, 3.5e6),
    )


def _matmuls() -> Iterator[Sized]:
    for number, (tokens, (depth, columns)) in enumerate(product(TOKENS, LINEAR)):
        yield tokens * depth * columns, operators.matmul(tokens, depth, columns, accumulate=number % 5 == 0)


def _batch_matmuls() -> Iterator[Sized]:
    for tokens, (heads, size) in product(TOKENS, ATTENTION):
        for depth, columns in ((size, tokens), (tokens, size)):
            yield heads * tokens * tokens * size, operators.batch_matmul(heads, tokens, depth, columns)


def _convolutions() -> Iterator[Sized]:
    for layout, resolution, (channels, filters, window, stride, scale) in product(LAYOUTS, RESOLUTIONS, CONVOLUTIONS):
        size = resolution // scale
        benchmark = operators.conv(layout, 1, channels, size * stride + window - 1, filters, window, stride)
        yield size**2 * channels * filters * window**2, benchmark


def _depthwise_convolutions() -> Iterator[Sized]:
    for layout, batch, resolution, (channels, window, stride, scale) in product(
        LAYOUTS, (1, 4), RESOLUTIONS, DEPTHWISE
    ):
        size = resolution // scale
        benchmark = operators.depthwise_conv(layout, batch, channels, size * stride + window - 1, window, stride)
        yield batch * size**2 * channels * window**2, benchmark


def _poolings() -> Iterator[Sized]:
    for layout, batch, resolution, (kind, channels, window, stride, scale) in product(
        LAYOUTS, (1, 4), RESOLUTIONS, _POOLING
    ):
        size = resolution // scale
        benchmark = operators.pooling(layout, kind, batch, channels, size * stride + window % 2 * 2, window, stride)
        yield batch * size**2 * channels * window**2, benchmark


def _elementwise() -> Iterator[Sized]:
    for layout, batch, resolution, (channels, scale) in product(LAYOUTS, (2, 4, 16), RESOLUTIONS, _ACTIVATIONS):
        size = resolution // scale
        for make in (operators.add, operators.relu):
            yield batch * size**2 * channels, make(*image_shape(layout, batch, channels, size, size))
