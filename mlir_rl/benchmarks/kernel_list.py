"""The kernels on which we are compared with other systems. Nothing is trained or tuned on them."""

from mlir_rl.benchmarks import operators
from mlir_rl.benchmarks.benchmark import Benchmark
from mlir_rl.benchmarks.layers import NCHW, NHWC

AGAINST_TVM = (
    "matmul_256_512_1024",
    "matmul_1024_1024_1024",
    "matmul_257_509_1021",
    "conv_2d_nchw_8_128_28_512_k1s1",
    "conv_2d_nchw_1_3_230_64_k7s2",
    "conv_2d_nhwc_1_64_58_64_k3s1",
)


def kernel_list() -> list[Benchmark]:
    return [
        *_from_the_paper(),
        operators.matmul(1024, 1024, 1024),
        operators.matmul(197, 385, 1155),
        operators.matmul(257, 509, 1021),
        operators.matmul(4, 4096, 1024),
        operators.matmul(4096, 512, 8),
        operators.matmul(12, 3000, 5000),
        operators.matmul(1, 3000, 5000),
        operators.matmul(5000, 3000, 1),
        operators.matmul(127, 331, 67, "f64"),
        operators.batch_matmul(12, 197, 64, 197),
        operators.batch_matmul(12, 197, 197, 64),
        *(
            operators.conv(layout, 1, *sizes)
            for sizes in ((3, 230, 64, 7, 2), (64, 58, 64, 3, 1), (128, 58, 128, 3, 2))
            for layout in (NCHW, NHWC)
        ),
        operators.depthwise_conv(NHWC, 8, 144, 58, 3, 1),
        operators.dense("relu", 128, 768, 3072),
        operators.dense("gelu", 197, 384, 1536),
        operators.softmax(1024, 1000),
        operators.layer_norm(1576, 768),
        operators.transpose(1024, 1536),
        operators.row_sum(4096, 1024),
        operators.matmul(512, 512, 512, "f64"),
        operators.conv(NCHW, 1, 64, 30, 64, 3, 1, "f64"),
    ]


def _from_the_paper() -> list[Benchmark]:
    """The evaluation shapes of MLIR RL (arXiv 2409.11068), with a batch of 8 for its 256."""
    matmuls = ((1536, 1000), (256, 128), (256, 512), (512, 1024))
    return [
        *(operators.matmul(256, *sizes) for sizes in matmuls),
        *(operators.conv(NCHW, 8, *sizes, 1, 1) for sizes in ((128, 28, 512), (512, 28, 128), (64, 56, 256))),
        *(operators.pooling(NCHW, "max", 8, *sizes, 3, 2) for sizes in ((336, 43), (64, 114), (64, 147))),
        *(operators.add(8, *sizes) for sizes in ((14, 14, 88), (42, 42, 168), (7, 7, 2048))),
        *(operators.relu(8, *sizes) for sizes in ((100,), (512,), (57, 57, 64))),
    ]
