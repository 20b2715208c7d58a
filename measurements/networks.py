"""Short stretches of the usual kinds of network, at random sizes.

None has the image sizes or the widths of the networks on which we are compared with other runtimes.
"""

import math
from collections.abc import Callable
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

COMPARED_SIDES, COMPARED_WIDTHS = (7, 14, 28, 56, 112, 224), (384, 768)
_ACTIVATIONS = (nn.ReLU, nn.ReLU, nn.ReLU, nn.ReLU6, nn.SiLU, nn.GELU, nn.Hardswish, nn.LeakyReLU)


class Network(NamedTuple):
    module: nn.Module
    shape: tuple[int, ...]
    """Of its one input."""


class _Wired(nn.Module):
    """Gives `wiring` the input, and then its parts."""

    def __init__(self, wiring: Callable[..., Tensor], *parts: nn.Module) -> None:
        super().__init__()
        self._wiring, self.parts = wiring, nn.ModuleList(parts)

    def forward(self, x: Tensor) -> Tensor:
        return self._wiring(x, *self.parts)


def random_network(random: Random) -> Network:
    return random.choices((_convolutional, _transformer, _perceptron), (12, 7, 1))[0](random)


def _size(random: Random, least: float, most: float, units: tuple[int, ...], avoided: tuple[int, ...] = ()) -> int:
    """Even on a log scale, and a multiple of one of the units."""
    while True:
        size, unit = math.exp(random.uniform(math.log(least), math.log(most))), random.choice(units)
        if (rounded := unit * round(size / unit)) >= least and rounded not in avoided:
            return rounded


def _residual(*layers: nn.Module) -> nn.Module:
    return _Wired(lambda x, branch: x + branch(x), nn.Sequential(*layers))


def _conv(inputs: int, outputs: int, window: int = 1, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, window, stride, window // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def _convolutional(random: Random) -> Network:
    """As in real networks, smaller images have more channels."""
    avoided = (*COMPARED_SIDES, *(2 * side - 1 for side in COMPARED_SIDES))
    side, batch = _size(random, 5, 100, (1, 2, 4, 8), avoided), random.choice((1, 1, 1, 1, 2, 4))
    channels = max(16, _size(random, 1200 / side / batch**0.5, 5000 / side / batch**0.5, (8, 8, 16, 32, 64)))
    activation, stages = random.choice(_ACTIVATIONS)(), (_plain, _basic, _bottleneck, _inverted, _mixing, _branching)
    if side > 24 and random.random() < 0.7:
        window, stride = random.choice(((3, 1), (3, 2), (3, 2), (7, 2), (5, 2)))
        first, shape = [_conv(3, channels, window, stride), activation], (batch, 3, side * stride, side * stride)
    else:
        stride = random.choice((1, 2))
        first = [_conv(channels // stride, channels, random.choice((1, 3)), stride), activation]
        shape = (batch, channels // stride, side * stride, side * stride)
    stage = random.choices(stages, (3, 3, 3, 4, 2, 1))[0](random, channels, activation)
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, _size(random, 10, 900, (1, 10))))
    poolings = (nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2))
    last = random.choice((head, head, *poolings, nn.GroupNorm(4, channels), nn.Identity()))
    return Network(nn.Sequential(*first, stage, last), shape)


def _plain(random: Random, channels: int, activation: nn.Module) -> nn.Module:
    wide = channels * random.choice((1, 2))
    return nn.Sequential(_conv(channels, wide, 3), activation, _conv(wide, channels, random.choice((1, 3))), activation)


def _basic(_: Random, channels: int, activation: nn.Module) -> nn.Module:
    return nn.Sequential(_residual(_conv(channels, channels, 3), activation, _conv(channels, channels, 3)), activation)


def _bottleneck(random: Random, channels: int, activation: nn.Module) -> nn.Module:
    wide, groups = channels * random.choice((2, 4, 4)), random.choice((1, 1, 1, 1, 4))
    inner = (_conv(wide, channels), activation, _conv(channels, channels, 3, groups=groups), activation)
    return nn.Sequential(_conv(channels, wide), _residual(*inner, _conv(channels, wide)), _conv(wide, channels))


def _inverted(random: Random, channels: int, activation: nn.Module) -> nn.Module:
    narrow, stride = max(8, channels // 24 * 8), random.choice((1, 1, 2))
    wide = narrow * random.choice((3, 4, 6, 6))
    layers = [_conv(narrow, wide), activation, _conv(wide, wide, random.choice((3, 3, 5)), stride, wide), activation]
    if random.random() < 0.3:
        gate = (nn.AdaptiveAvgPool2d(1), _conv(wide, narrow), activation, _conv(narrow, wide), nn.Sigmoid())
        layers.append(_Wired(lambda x, squeeze: x * squeeze(x), nn.Sequential(*gate)))
    block = (_residual if stride == 1 else nn.Sequential)(*layers, _conv(wide, narrow))
    return nn.Sequential(_conv(channels, narrow), block, _conv(narrow, channels))


def _mixing(random: Random, channels: int, _: nn.Module) -> nn.Module:
    """A wide depthwise window, and then a perceptron on each pixel."""
    mlp = (nn.LayerNorm(channels), nn.Linear(channels, 4 * channels), nn.GELU(), nn.Linear(4 * channels, channels))
    on_pixels = _Wired(lambda x, layers: layers(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), nn.Sequential(*mlp))
    return _residual(_conv(channels, channels, random.choice((5, 7, 7)), groups=channels), on_pixels)


def _branching(random: Random, channels: int, activation: nn.Module) -> nn.Module:
    branches = (nn.Sequential(_conv(channels, channels // 2, each), activation) for each in (1, random.choice((3, 5))))
    return _Wired(lambda x, *parts: torch.cat([part(x) for part in parts], 1), *branches)


def _transformer(random: Random) -> Network:
    """One layer. A decoder has the gated perceptron and the norm of recent language models."""
    size, is_decoder = random.choice((32, 48, 64, 64, 64, 80, 128)), random.random() < 0.4
    width = _size(random, 2 * size, 1100, (size,), COMPARED_WIDTHS)
    tokens = 1 if is_decoder and random.random() < 0.3 else _size(random, 4, 2e5 / max(width, 400), (1, 1, 8, 16))
    batch, norm = random.choice((1, 1, 1, 2, 4)) if tokens < 100 else 1, nn.RMSNorm if is_decoder else nn.LayerNorm

    def attend(x: Tensor, *projections: nn.Module) -> Tensor:
        parts = (part for each in projections for part in each(x).split(width, -1))
        query, key, value = (each.unflatten(-1, (-1, size)).transpose(1, 2) for each in parts)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=is_decoder)
        return mixed.transpose(1, 2).flatten(2)

    def linear(inputs: int, outputs: int) -> nn.Module:
        return nn.Linear(inputs, outputs, bias=not is_decoder)

    projections = random.choice(([linear(width, 3 * width)], [linear(width, width) for _ in range(3)]))
    wide = _size(random, 2 * width, 4.2 * width, (64, width))
    if is_decoder:
        up: nn.Module = _Wired(lambda x, a, b: functional.silu(a(x)) * b(x), linear(width, wide), linear(width, wide))
    else:
        up = nn.Sequential(linear(width, wide), random.choice((nn.GELU(), nn.GELU("tanh"), nn.ReLU())))
    layers = [
        _residual(norm(width), _Wired(attend, *projections), linear(width, width)),
        _residual(norm(width), up, linear(wide, width)),
    ]
    if is_decoder and random.random() < 0.5:
        layers.append(_Wired(lambda x, head: head(x[:, -1]), linear(width, _size(random, 2000, 20_000, (1, 64)))))
    return Network(nn.Sequential(*layers), (batch, tokens, width))


def _perceptron(random: Random) -> Network:
    inputs, *widths = (_size(random, 64, 4000, (1, 16, 64, 128), COMPARED_WIDTHS) for _ in range(4))
    layers = (nn.Sequential(nn.Linear(*pair), nn.ReLU()) for pair in zip([inputs, *widths], widths, strict=False))
    return Network(nn.Sequential(*layers), (random.choice((1, 1, 2, 8, 20, 48)), inputs))
