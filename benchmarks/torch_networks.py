"""The networks that we are compared with PyTorch on, with random weights and batch-norm statistics."""

from collections.abc import Callable

from torch import Tensor, nn

from mlir_rl.benchmarks.model_suite import MOBILENET_STAGES, RESNET_CHANNELS, VGG_STAGES

CLASSES = 1000


class Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x).add_(self.shortcut(x))


def conv_norm(inputs: int, filters: int, window: int, stride: int = 1, groups: int = 1) -> nn.Module:
    conv, norm = nn.Conv2d(inputs, filters, window, stride, window // 2, 1, groups, False), nn.BatchNorm2d(filters)
    nn.init.kaiming_normal_(conv.weight)
    for name, value in norm.state_dict().items():
        if name != "num_batches_tracked":
            value.uniform_(*((0.5, 1.5) if name in ("weight", "running_var") else (-0.2, 0.2)))
    return nn.Sequential(conv, norm)


def resnet18() -> nn.Module:
    layers, inputs = [conv_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for channels in RESNET_CHANNELS:
        stride = channels // inputs
        first, second = conv_norm(inputs, channels, 3, stride), conv_norm(channels, channels, 3)
        shortcut = conv_norm(inputs, channels, 1, stride) if stride > 1 else None
        layers += [Residual(nn.Sequential(first, nn.ReLU(inplace=True), second), shortcut), nn.ReLU(inplace=True)]
        inputs = channels
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, CLASSES))


def mobilenet_v2() -> nn.Module:
    layers, inputs = [conv_norm(3, 32, 3, 2), nn.ReLU6(inplace=True)], 32
    for expansion, channels, repeats, first_stride in MOBILENET_STAGES:
        for stride in (first_stride, *[1] * (repeats - 1)):
            wide = expansion * inputs
            block = nn.Sequential(
                *([conv_norm(inputs, wide, 1), nn.ReLU6(inplace=True)] if expansion > 1 else []),
                *(conv_norm(wide, wide, 3, stride, wide), nn.ReLU6(inplace=True), conv_norm(wide, channels, 1)),
            )
            layers.append(Residual(block) if (inputs, stride) == (channels, 1) else block)
            inputs = channels
    layers += [conv_norm(inputs, 1280, 1), nn.ReLU6(inplace=True)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, CLASSES))


def vgg16() -> nn.Module:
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
    return nn.Sequential(*layers, nn.Linear(4096, CLASSES))


def encoder_layer() -> nn.Module:
    return nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True)


NETWORKS: dict[Callable[[], nn.Module], tuple[int, ...]] = {
    resnet18: (1, 3, 224, 224),
    mobilenet_v2: (1, 3, 224, 224),
    vgg16: (1, 3, 224, 224),
    encoder_layer: (1, 128, 512),
}
