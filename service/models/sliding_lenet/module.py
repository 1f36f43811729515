"""A LeNet with convolutions in place of dense layers, so that it accepts any input width."""

from torch import Tensor, nn

from service.models.sliding_lenet.config import CONVOLUTIONS, SlidingLeNetConfig


class SlidingLeNet(nn.Module):
    def __init__(self, config: SlidingLeNetConfig) -> None:
        super().__init__()
        channels = config.get_output_channels()
        in_size = 1
        for name, kernel, stride, padding, dilation in config.get_stages():
            if name in channels:
                layer = nn.Conv2d(in_size, channels[name], kernel, stride, padding, (1, dilation))
                self.add_module(name, layer)
                in_size = channels[name]
            else:
                self.add_module(name, nn.MaxPool2d(kernel, stride))

    def forward(self, x: Tensor) -> dict[str, Tensor]:  # batch, 1, 32, width
        outputs = {}
        for name, layer in self.named_children():
            outputs[name] = x = layer(x).relu_() if name in CONVOLUTIONS else layer(x)
        return outputs  # output: batch, classes, 1, width / 4
