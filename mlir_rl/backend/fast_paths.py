"""The fused ops that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call at inference, in plain ones.

`from_torch` switches those paths off, but Dynamo has taken them before a back end is called.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mlir_rl.importers.pytorch.layers import LAYERS

aten = torch.ops.aten
_linear = LAYERS[aten.linear.default]
_PADDING_MASK = 1
"""The type of a mask with a row for each sequence. The others broadcast as they are."""


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    projections = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    query, key, value = (_linear(*each).unflatten(-1, (heads, -1)).transpose(1, 2) for each in projections)
    scores = (query @ key.mT) * (width // heads) ** -0.5
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == _PADDING_MASK else mask) != 0, -math.inf)
    shares = scores.softmax(-1)
    result = _linear((shares @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (shares.mean(1) if average_weights else shares) if need_weights else None


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (use_gelu, norm_first, epsilon), norms, layers = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return _attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(x: Tensor) -> Tensor:
        return _linear((functional.gelu if use_gelu else torch.relu)(_linear(x, *layers[:2])), *layers[2:])

    for block, (gain, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], gain, bias, epsilon))
        else:
            x = functional.layer_norm(x + block(x), [width], gain, bias, epsilon)
    return x


FAST_PATHS = {
    aten._native_multi_head_attention.default: _attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
