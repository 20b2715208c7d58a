import random

import torch
from torch.testing import assert_close

from mlir_rl.backend.transposed_convolution import by_phases


def test_phases_give_pytorchs_result_for_random_settings():
    draw = random.Random(0)
    for _ in range(150):
        rank, groups = draw.randint(1, 3), draw.randint(1, 2)
        strides = [draw.randint(1, 3) for _ in range(rank)]
        dilations = [draw.randint(1, 2) if stride == 1 else 1 for stride in strides]
        widths, extra = [draw.randint(1, 5) for _ in strides], [draw.randrange(stride) for stride in strides]
        x = torch.randn(2, 2 * groups, *(draw.randint(5, 6) for _ in strides), dtype=torch.float64)
        x[0, 0].view(-1)[2] = torch.inf
        weight = torch.randn(2 * groups, 3, *widths, dtype=torch.float64)
        bias = draw.choice([None, torch.randn(3 * groups, dtype=torch.float64)])
        arguments = (x, weight, bias, strides, [draw.randint(0, 2) for _ in strides], dilations, True, extra, groups)
        assert_close(by_phases(*arguments), torch.convolution(*arguments), equal_nan=True)


def test_it_compiles(logged):
    layer, x = torch.nn.ConvTranspose2d(8, 12, 3, stride=2, padding=1, output_padding=1), torch.randn(2, 8, 5, 6)
    assert_close(torch.compile(layer, backend="mlir_rl", options={"threads": 1})(x), layer(x))
    assert not logged()
