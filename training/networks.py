"""The detector and the embedder. `smallobjdb.features.regions` reads their outputs."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from training.artwork import KINDS

PART_STRIDE, GROUP_STRIDE = 8, 16
PATCH_HEIGHT, PATCH_WIDTH, PATCH_MARGIN = 32, 96, 1.15
EMBEDDING_SIZE = 128


def make_convolution(input_channels: int, output_channels: int, stride: int = 1, size: int = 3) -> nn.Sequential:
    convolution = nn.Conv2d(input_channels, output_channels, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(output_channels), nn.ReLU())


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.convolution = make_convolution(channels, channels)[:2]
        nn.init.constant_(self.convolution.get_parameter("1.weight"), 0.3)

    def forward(self, features: Tensor) -> Tensor:
        return functional.relu(features + self.convolution(features))


class RectifiedStem(nn.Module):
    """The magnitude of linear filters, so that a zero-mean input and its negative give equal features."""

    def __init__(self, channels: int, size: int, stride: int) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(1, channels, size, stride, (size - stride) // 2, bias=False)

    def forward(self, image: Tensor) -> Tensor:
        return self.convolution(image).abs()


class Detector(nn.Module):
    """From luma in [-1, 1], a map of parts (words and symbols) and a map of groups (whole logos and panels).

    A cell has 9 channels: the score's logit, the logit of being text, the centre's offset in cells (2), the log of the
    half-width and of the half-height, the cosine and sine of twice the baseline's angle, and the shear.
    """

    def __init__(self) -> None:
        super().__init__()
        self.stride8 = nn.Sequential(RectifiedStem(16, 8, 4), make_convolution(16, 32, 2), ResidualBlock(32))
        self.stride16 = nn.Sequential(make_convolution(32, 64, 2), ResidualBlock(64))
        self.stride32 = nn.Sequential(make_convolution(64, 96, 2), ResidualBlock(96), ResidualBlock(96))
        self.lateral32, self.lateral16 = nn.Conv2d(96, 64, 1), nn.Conv2d(64, 32, 1)
        self.fusion16 = ResidualBlock(64)
        self.part_head = nn.Sequential(make_convolution(32, 32), make_convolution(32, 48, size=1), nn.Conv2d(48, 9, 1))
        self.group_head = nn.Sequential(make_convolution(64, 64, size=1), nn.Conv2d(64, 9, 1))
        for head in self.part_head, self.group_head:
            list(head.parameters())[-1].data[:] = torch.tensor([-4, 0, 0, 0, 3, 2, 1, 0, 0])

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        features8 = self.stride8(image)
        features16 = self.stride16(features8)
        features32 = self.lateral32(self.stride32(features16))
        features16 = self.fusion16(features16 + functional.interpolate(features32, scale_factor=2.0))
        features8 = features8 + functional.interpolate(self.lateral16(features16), scale_factor=2.0)
        return self.part_head(features8), self.group_head(features16)


class Embedder(nn.Module):
    """From a standardised patch, an unnormalised embedding and the logits of `KINDS`."""

    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.Sequential(
            RectifiedStem(32, 6, 2),
            make_convolution(32, 32, 2),
            ResidualBlock(32),
            make_convolution(32, 96, 2),
            ResidualBlock(96),
            ResidualBlock(96),
            make_convolution(96, 160, 2),
            ResidualBlock(160),
            nn.Flatten(),
            nn.Linear(160 * (PATCH_HEIGHT // 16) * (PATCH_WIDTH // 16), 384, bias=False),
            nn.BatchNorm1d(384),
            nn.ReLU(),
        )
        self.projection = nn.Sequential(
            nn.Linear(384, EMBEDDING_SIZE, bias=False), nn.BatchNorm1d(EMBEDDING_SIZE, affine=False)
        )
        self.classifier = nn.Linear(384, len(KINDS))

    def forward(self, patches: Tensor) -> tuple[Tensor, Tensor]:
        features = self.trunk(patches)
        return self.projection(features), self.classifier(features)
