"""Backbones with random weights, and synthetic photos that they can tell apart."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

COLOURS = {"red": (200, 60, 50), "green": (60, 180, 70), "blue": (50, 70, 200)}
BACKBONE_SIDE = 64


def save_backbone(
    directory: Path, architecture: str = "test_efficientnet", side: int = BACKBONE_SIDE
) -> Path:
    """Write a directory in timm's format. The default architecture is tiny, and is quantised."""
    import safetensors.torch
    import timm
    import torch

    torch.manual_seed(0)
    network = timm.create_model(architecture)
    with torch.no_grad():  # batch statistics keep the activations in a trained network's range
        for module in network.modules():
            module.momentum = 1
        noise = torch.rand(16, 3, 3, 3) * 2 - 1
        network(torch.nn.functional.interpolate(noise, side, mode="bicubic"))
    settings = {"input_size": [3, side, side], "mean": [0.5] * 3, "std": [0.5] * 3}
    config = {"architecture": architecture, "pretrained_cfg": network.pretrained_cfg | settings}
    directory.mkdir(parents=True)
    (directory / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_model(network, str(directory / "model.safetensors"))
    return directory


def make_photo(
    rng: np.random.Generator, colour: Sequence[int], size: tuple[int, int] = (96, 72)
) -> Image.Image:
    """Return a mottled image whose mean is near `colour`."""
    blotches = np.clip(rng.normal(colour, 35, (9, 12, 3)), 0, 255).astype(np.uint8)
    return Image.fromarray(blotches).resize(size, Image.Resampling.BICUBIC)


def save_photos(directory: Path, rng: np.random.Generator, count: int = 12) -> Path:
    """Write `count` photos for each class."""
    for label, colour in COLOURS.items():
        (directory / label).mkdir(parents=True)
        for index in range(count):
            make_photo(rng, colour).save(directory / label / f"{index}.jpg")
    return directory
