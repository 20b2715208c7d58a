"""The networks on which we are compared with other runtimes. Each takes tensors and gives one."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

IMAGE = (1, 3, 224, 224)
VGG_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))
"""The suite has these too, but importing it would add MLIR to every peer's memory."""
_MINILM, _GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"


class Model(NamedTuple):
    module: nn.Module
    inputs: tuple[Tensor, ...]


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__()
        self.model, self._options = model, options

    def forward(self, first: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.model(first, **self._options, **({} if mask is None else {"attention_mask": mask}))[0]


def _pretrained(kind: str, name: str) -> Any:
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)


def _on_image(model: nn.Module) -> Model:
    return Model(FirstOutput(model), (torch.randn(IMAGE),))


def _untrained(family: str) -> Model:
    """With the default configuration. Batch norms get the statistics of one batch, or the signal would fade."""
    config = getattr(transformers, f"{family}Config")(num_labels=1000)
    model = getattr(transformers, f"{family}ForImageClassification")(config)
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.momentum = 1
    model.train()(torch.randn(2, *IMAGE[1:]))
    return _on_image(model)


def _vgg16() -> Model:
    """transformers has none."""
    layers, inputs = list[nn.Module](), 3
    for channels, repeats in VGG_STAGES:
        for _ in range(repeats):
            conv = nn.Conv2d(inputs, channels, 3, padding=1)
            nn.init.kaiming_normal_(conv.weight)
            layers += [conv, nn.ReLU(inplace=True)]
            inputs = channels
        layers.append(nn.MaxPool2d(2))
    layers.append(nn.Flatten())
    for inputs in (512 * 7 * 7, 4096):
        layers += [nn.Linear(inputs, 4096), nn.ReLU(inplace=True)]
    return Model(nn.Sequential(*layers, nn.Linear(4096, 1000)), (torch.randn(IMAGE),))


def _minilm(length: int) -> Model:
    tokens = torch.randint(1000, 20_000, (1, length))
    mask = (torch.arange(length) < length - 3).long()[None]
    return Model(FirstOutput(_pretrained("AutoModel", _MINILM)), (tokens, mask))


def _gpt2(length: int) -> Model:
    """The logits of the next token, without a cache."""
    model = FirstOutput(_pretrained("AutoModelForCausalLM", _GPT2), use_cache=False, logits_to_keep=1)
    return Model(model, (torch.randint(1000, 20_000, (1, length)),))


MODELS: dict[str, Callable[[], Model]] = {
    "ResNet-18": lambda: _on_image(_pretrained("AutoModelForImageClassification", "microsoft/resnet-18")),
    "ResNet-50": lambda: _on_image(_pretrained("AutoModelForImageClassification", "microsoft/resnet-50")),
    "MobileNetV2": partial(_untrained, "MobileNetV2"),
    "ConvNeXt-tiny": partial(_untrained, "ConvNext"),
    "VGG-16": _vgg16,
    "ViT-S/14": lambda: _on_image(_pretrained("AutoModel", "facebook/dinov2-small")),
    "MiniLM, 32 tokens": partial(_minilm, 32),
    "MiniLM, 128 tokens": partial(_minilm, 128),
    "distilgpt2, 64 tokens": partial(_gpt2, 64),
    "distilgpt2, 1 token": partial(_gpt2, 1),
}


def load_model(name: str) -> Model:
    """The same weights and inputs in every process."""
    torch.manual_seed(0)
    with torch.no_grad():
        module, inputs = MODELS[name]()
    return Model(module.eval().requires_grad_(False), inputs)
