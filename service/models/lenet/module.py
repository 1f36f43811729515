"""LeNet-5 (LeCun et al. 1998)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from service.models.lenet.config import LeNetConfig
from service.models.out_of_distribution import OutOfDistributionScorer

ACTIVATIONS = {"relu": nn.ReLU, "sigmoid": nn.Sigmoid, "tanh": nn.Tanh}
CHROMA_BINS = 12  # on each of two axes
BRIGHTNESS_OFFSET = 0.15  # keeps the chroma of dark, noisy pixels near zero


def _compute_chroma_histogram(images: Tensor) -> Tensor:
    """Return the square root of a soft 2-D histogram of brightness-normalised chroma."""
    red, green, blue = functional.avg_pool2d(images, 2).flatten(2).unbind(1)  # batch, 256
    brightness = red + green + blue + BRIGHTNESS_OFFSET
    centres = torch.arange(CHROMA_BINS, device=images.device)[:, None] - (CHROMA_BINS - 1) / 2
    chroma = torch.stack([red - green, (red + green) / 2 - blue]) / brightness
    chroma = chroma.clamp(-0.5, 0.5)[:, :, None] * (CHROMA_BINS - 1)
    rows, columns = (1 - (chroma - centres).abs()).relu().unbind()  # batch, bins, 256
    return (rows @ columns.mT).flatten(1).sqrt()


class LeNet(nn.Module):
    def __init__(self, config: LeNetConfig) -> None:
        super().__init__()
        self.pooling = config.pooling
        self.none_class = config.none_class
        self.activation = ACTIVATIONS[config.activation]()
        self.conv1 = nn.Conv2d(config.channels, 6, 5)
        self.conv2 = nn.Conv2d(6, 16, 5)
        self.fc1 = nn.Linear(400, 120)
        self.fc2 = nn.Linear(120, 84)
        self.output = nn.Linear(84, config.classes)
        self.familiarity: OutOfDistributionScorer | None = None
        if config.prototypes:
            size = 84 + 16 + (CHROMA_BINS**2 if config.channels == 3 else 0)
            self.familiarity = OutOfDistributionScorer(
                size, size, config.prototypes, spherical=False
            )

    @staticmethod
    def compute_descriptors(images: Tensor, layers: dict[str, Tensor]) -> list[Tensor]:
        """Return the inputs of `familiarity`: class features, texture and, for RGB, chroma.

        `fc2` alone keeps only discriminative features, and misses many out-of-distribution inputs.
        """
        features = [layers["fc2"], layers["pool2"].mean((2, 3))]
        return [*features, _compute_chroma_histogram(images)] if images.shape[1] == 3 else features

    def apply_pooling(self, x: Tensor) -> Tensor:
        if self.pooling == "max":
            return functional.max_pool2d(x, 2)
        average = functional.avg_pool2d(x, 2)
        # The ONNX exporter ignores divisor_override, so a sum is the average times the area.
        return average * 4 if self.pooling == "sum" else average

    def forward(self, images: Tensor) -> dict[str, Tensor]:  # batch, channels, 32, 32
        outputs = {"conv1": self.activation(self.conv1(images))}  # 6, 28, 28
        outputs["pool1"] = x = self.apply_pooling(outputs["conv1"])  # 6, 14, 14
        outputs["conv2"] = x = self.activation(self.conv2(x))  # 16, 10, 10
        outputs["pool2"] = x = self.apply_pooling(x)  # 16, 5, 5
        outputs["flatten"] = x = x.flatten(1)  # 400
        outputs["fc1"] = x = self.activation(self.fc1(x))
        outputs["fc2"] = x = self.activation(self.fc2(x))
        outputs["output"] = self.output(x)
        if self.familiarity:
            outputs["familiarity"] = self.familiarity(
                torch.cat(self.compute_descriptors(images, outputs), 1)
            )
        elif self.none_class:
            outputs["familiarity"] = outputs["output"].amax(1)
        return outputs
