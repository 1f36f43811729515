"""The sign U-Net: it segments writing without its frame, and detects a second character."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from service.export.publish import export_to_onnx

INPUT_CHANNELS = 4  # of `compute_features`
CHANNELS = 8, 24, 32, 48  # at strides 2, 4, 8 and 16
MAX_STRIDE = 16
CHANNELS_PER_MASK = 4  # the head runs at stride 2, and a pixel shuffle restores the resolution


def make_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
) -> nn.Sequential:
    padding = (kernel_size - 1) // 2
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU())


class SignUNet(nn.Module):
    """The deep levels have a large enough receptive field to tell a ruled line from a stroke.

    The second mask, of the leading character, is an auxiliary training target and is not exported.
    """

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.ModuleList([make_conv_block(INPUT_CHANNELS, CHANNELS[0], 4, stride=2)])
        self.projections = nn.ModuleList()
        self.decoder = nn.ModuleList()
        for fine, coarse in pairwise(CHANNELS):
            downsample = make_conv_block(fine, coarse, stride=2)
            self.encoder.append(nn.Sequential(downsample, make_conv_block(coarse, coarse)))
            self.projections.insert(0, nn.Conv2d(coarse, fine, 1))
            self.decoder.insert(0, make_conv_block(fine, fine))
        self.global_context = nn.Conv2d(CHANNELS[-1], CHANNELS[-1], 1)
        self.mask_head = nn.Conv2d(CHANNELS[0], 2 * CHANNELS_PER_MASK, 1)
        self.neighbour_head = nn.Linear(CHANNELS[2] + CHANNELS[1], 1)

    def compute_logits(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return mask logits (batch, 8, height / 2, width / 2) and neighbour logits (batch,)."""
        skips = []
        for stage in self.encoder:
            x = stage(x)
            skips.append(x)
        x = skips.pop() + self.global_context(x.amax((2, 3), keepdim=True))
        decoded = []  # at strides 8, 4 and 2
        for projection, stage in zip(self.projections, self.decoder, strict=True):
            x = stage(skips.pop() + functional.interpolate(projection(x), scale_factor=2.0))
            decoded.append(x)
        pooled = torch.cat([features.amax((2, 3)) for features in decoded[:-1]], 1)
        return self.mask_head(x), self.neighbour_head(pooled)[:, 0]

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the stroke mask and the probability of a second character."""
        mask_logits, neighbour_logits = self.compute_logits(x)
        stroke_logits = functional.pixel_shuffle(mask_logits[:, :CHANNELS_PER_MASK], 2)
        return stroke_logits.sigmoid(), neighbour_logits.sigmoid()


def export_unet(network: SignUNet) -> bytes:
    """Return an ONNX graph for any height and width that are multiples of `MAX_STRIDE`."""
    dynamic_axes = {
        2: MAX_STRIDE * torch.export.Dim("rows", min=2),
        3: MAX_STRIDE * torch.export.Dim("columns", min=2),
    }
    example = torch.zeros(1, INPUT_CHANNELS, 64, 96)
    network.to(memory_format=torch.contiguous_format)
    return export_to_onnx(
        network.eval(), {"input": (example, dynamic_axes)}, ["strokes", "several"]
    )
