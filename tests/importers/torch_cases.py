"""Functions that a PyTorch importer easily gets wrong, each with its inputs."""

import math

import torch
import torch.nn.functional as F

NAN, INF = math.nan, math.inf
_generator = torch.Generator().manual_seed(0)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=_generator).to(dtype)


def ints(high, *shape):
    return torch.randint(high, shape, generator=_generator)


def assigned(x, rows):
    y = x.clone()
    y[x > 1] = 0
    y[:, x[0] < 0] = -2.0
    y[rows, 1:3] = x[:3, :2]
    y[0].mul_(2)
    y.diagonal().add_(1)
    return y


def collatz(x):
    def step(x, steps):
        return torch.where(x % 2 == 0, x // 2, 3 * x + 1), steps + 1

    return torch.while_loop(lambda x, _: x[0] != 1, step, (x, torch.zeros((), dtype=torch.int64)))


def branches(x, w):
    return [
        torch.cond(test, lambda x: F.linear(x, w) + 1, lambda x: x.cos(), (x,)) for test in (x[0, 0] > 0, x[0, 0] <= 0)
    ]


def unsigned(x, y):
    pooled = F.max_pool2d(x[None], (1, 2))
    return x.float() / 255, (y * 255).to(torch.uint8), x.sum(), x // 3, x >> 1, x > 100, x.argmax(), x.sort()[0], pooled


def divisions(x, y):
    return x // 10, x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x**2, y**y, x << y, x >> y


def nans(x):
    running = (*x.cummax(0), *x.sort(descending=True), *F.max_pool1d(x[None], 2, return_indices=True))
    return x.clamp(-1, 1), F.relu6(x), torch.maximum(x, x.flip(0)), x == x, x.argmax(), x.argmin(), x.median(), *running


def scatters(x, places, rows):
    return (
        x.scatter(1, places[:, :1], 5.0),
        x.scatter_add(1, places, x),
        x.scatter_reduce(0, places, x, "mean", include_self=False),
        x.index_add(0, rows, x[:3], alpha=2),
        x.index_copy(1, rows[:2], x[:, :2]),
        x.index_put((rows, -1 - rows), x[0, :3], accumulate=True),
        x.masked_scatter(places > 1, x * 2),
    )


CHANNELS_LAST = normal(2, 3, 2, 2).contiguous(memory_format=torch.channels_last)
CASES = {
    "unsigned": (unsigned, torch.tensor([[0, 200, 255, 7]], dtype=torch.uint8), torch.tensor([0.0, 0.5, 0.8, 1.0])),
    "wide unsigned": (lambda x: (x.double(), x.to(torch.uint16)), torch.tensor([2**32 - 1, 5], dtype=torch.uint32)),
    "int8 times a number": (lambda x: (x * 2, x + 1.5), torch.tensor([1, 100], dtype=torch.int8)),
    "int64 division": (divisions, torch.tensor([1758000000123456789, -7, 1 - 2**63, 9]), torch.tensor([7, 2, -1, 70])),
    "nan": (nans, torch.tensor([0.5, NAN, -INF, NAN, 7.0, 0.5])),
    "half attention": (
        F.scaled_dot_product_attention,
        *(torch.full((1, 1, rows, 64), 33.0).half() for rows in (1, 2)),
        torch.ones(1, 1, 2, 2).half(),
    ),
    "half means": (
        lambda x: (F.adaptive_avg_pool2d(x, 1), F.avg_pool2d(x, 64), x.flatten().cumsum(0), x.std(), x * 1e-8 * 1e5),
        torch.full((1, 1, 64, 64), 300.0).half(),
    ),
    "bf16 layers": (
        lambda x, w: (F.linear(x, w, w[0]), x.softmax(-1), F.layer_norm(x, (8,)), F.gelu(x)),
        *(normal(8, 8, dtype=torch.bfloat16) for _ in range(2)),
    ),
    "uneven pooling": (
        lambda x: (
            *F.adaptive_max_pool2d(x, (3, 4), return_indices=True),
            F.adaptive_avg_pool3d(x, (1, 3, 4)),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool2d(x, 40_000, ceil_mode=True),
            *F.max_pool2d(x, 3, 2, 1, 2, ceil_mode=True, return_indices=True),
        ),
        normal(1, 2, 7, 10),
    ),
    "crops and rolls": (lambda x: (F.pad(x, (-1, 2, 1, -2)) * 2, x.roll((5, -9), (0, 1)), x.roll(13)), normal(3, 4)),
    "grouped transposed convolution": (
        lambda x, w: (
            F.conv_transpose2d(x, w, None, 2, 1, 1, 2),
            F.conv_transpose1d(x[0], w[:, :1, 0], None, 3, 3, 0, 4),
        ),
        normal(1, 4, 4, 4),
        normal(4, 3, 2, 3),
    ),
    "scans": (lambda x: (x.cumsum(1), x.cumprod(0), x.logcumsumexp(1), (x > 0).cumsum(1)), normal(3, 11)),
    "sorting": (
        lambda x, n: (*x.topk(3), x.argsort(0), *n.sort(stable=True), torch.bucketize(x, x[0].sort()[0])),
        normal(5, 13),
        ints(4, 37),
    ),
    "scatters": (scatters, normal(4, 4), ints(4, 4, 4), torch.tensor([2, 0, 2])),
    "assignments": (assigned, normal(4, 4), torch.tensor([3, 0, -2])),
    "bags and fake quantization": (
        lambda x, i: (
            *(
                F.embedding_bag(i, x, torch.tensor([0, 2, 2]), mode=mode, padding_idx=1)
                for mode in ("sum", "mean", "max")
            ),
            torch.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 15),
            torch.fake_quantize_per_channel_affine(x, torch.tensor([0.1, 0.2, 0.3]), torch.ones(3).int(), 1, -8, 7),
        ),
        normal(4, 3),
        torch.tensor([3, 1, 0, 2, 2]),
    ),
    "interpolated infinity": (
        lambda x: F.interpolate(x, (3, 7), mode="bilinear"),
        torch.tensor([[[[1, INF, 2, 3]] * 2]]),
    ),
    "interpolated bytes": (
        lambda x: [F.interpolate(x, size, mode="bilinear") for size in ((3, 3), (4, 9), (11, 2))],
        (torch.arange(96) * 37 % 256).to(torch.uint8).reshape(2, 3, 4, 4),
    ),
    "views of other layouts": (
        lambda x: (
            F.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3).transpose(1, 2).view(2, -1),
            F.conv2d(x, CHANNELS_LAST).permute(0, 2, 3, 1).view(-1),
        ),
        normal(2, 3, 4, 4),
    ),
    "cond": (branches, normal(3, 3), normal(3, 3)),
    "while": (collatz, torch.tensor([6, 7])),
    "views alone": (lambda x: (x.reshape(2, 6), x[1:], x), normal(3, 4)),
}
