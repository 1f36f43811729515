"""Load a pretrained backbone, extract the features of photos, and fit a linear head to them."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import numpy as np
import timm
import torch
from torch import Tensor
from torch.nn import functional

from service.datasets.images import ImageExample
from service.errors import InvalidError
from service.models.backbone.config import BackboneConfig
from service.models.backbone.efficientnet import ARCHITECTURES, NORMALISATION
from service.models.backbone.module import LinearHead, PhotoClassifier, build_graph, run_stages
from service.models.base import describe_layer
from service.preprocessing.limits import Limits
from service.preprocessing.transforms.image import load_photo
from service.runtime.arrays import Array
from service.runtime.sessions import open_session
from service.schemas import Layer
from service.terminal import print_status
from service.training.cross_validation import Learner
from service.training.loading import load_examples
from service.training.loop import TrainingOptions
from service.training.splits import Split, compute_class_weights

DEFAULT_BACKBONE = "timm/tf_efficientnetv2_s.in21k"
REVISIONS = {
    DEFAULT_BACKBONE: "91e43067637cfaf6f3d55d927a7d6a96a481ff8c",
    "timm/mobilenetv3_large_100.ra_in1k": "96f46a1c52932f27492dff66c72378eb99b443a7",
}
HUB_TIMEOUT = 10  # seconds
MAX_SIZE = 224  # pixels; 160 halves the time, and costs the default 2.5 points of accuracy
BATCH_SIZE = 16  # the first batch also sets the ranges of a quantised backbone
THUMBNAIL_SIDE = 16  # pixels, for finding duplicates
RIDGE_PENALTY = 0.3  # for features of unit length
LOGIT_GAIN = 10  # brings the fitted temperature near 1


def _download_snapshot(repository: str) -> Path:
    """Return the cached directory of `repository`, whose name is its revision."""
    revision = REVISIONS.get(repository)
    for name in "config.json", "model.safetensors":
        path = hub.try_to_load_from_cache(repository, name, revision=revision)
        if not isinstance(path, str):
            # Fail fast if the hub is unreachable: a download retries for almost a minute.
            url = hub.hf_hub_url(repository, name, revision=revision)
            hub.get_hf_file_metadata(url, timeout=HUB_TIMEOUT)
            print_status(f"Downloading {name} of {repository}, once.")
            path = hub.hf_hub_download(repository, name, revision=revision)
    return Path(str(path)).parent


def _describe_stages(network: Any, size: int) -> list[Layer]:
    """Find the pixels and parameters on which each stage's central cell depends, by gradient."""
    image = torch.randn(1, 3, size, size, requires_grad=True)
    table: list[Layer] = []
    for number, stage in enumerate(run_stages(network, image), 1):
        cell = stage[0, :, stage.shape[2] // 2, stage.shape[3] // 2].square().sum()
        image_gradient, *gradients = torch.autograd.grad(
            cell, [image, *network.parameters()], retain_graph=True, allow_unused=True
        )
        count = sum(gradient.numel() for gradient in gradients if gradient is not None)
        count -= sum(layer["parameters"] for layer in table)
        layer = describe_layer(f"stage{number}", list(stage.shape[1:]), count)
        table.append(layer | {"receptive_field": int(image_gradient.any(2).any(1).sum())})
    return table


def load_backbone(source: str) -> tuple[Any, BackboneConfig, dict[str, str]]:
    """Return the network, its config for one class, and its origin for the manifest."""
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        if (directory := Path(source)).is_dir():
            origin = {"backbone": directory.resolve().name}
        else:
            repository = source if "/" in source else timm.get_pretrained_cfg(source).hf_hub_id
            directory = _download_snapshot(repository)
            origin = {"backbone": repository, "revision": directory.name}
        network = timm.create_model(f"local-dir:{directory}", pretrained=True, num_classes=0).eval()
        settings = network.pretrained_cfg
        size = settings["input_size"][-1]
        size = size if settings.get("fixed_input_size") else min(size, MAX_SIZE)
        mean, std = (tuple(settings[key]) for key in ("mean", "std"))
        name = settings["architecture"]
        config = BackboneConfig(
            classes=1,
            prototypes=1,
            name=name,
            size=size,
            mean=mean,
            std=std,
            quantised=name in ARCHITECTURES and mean == std == NORMALISATION,
            stages=_describe_stages(network, size),
        )
    except Exception as error:  # the hub, its HTTP client and timm raise their own types
        reason = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        detail = (
            f"Cannot load the backbone {source}: {reason}. --backbone takes a timm name or a "
            "local directory; `--backbone none` trains LeNet, which needs no download."
        )
        raise InvalidError("bad_backbone", detail) from error
    return network, config, origin


@torch.no_grad()
def extract_features(
    module: PhotoClassifier, config: BackboneConfig, examples: Sequence[ImageExample]
) -> tuple[list[ImageExample], Tensor, Tensor]:
    """Return the usable examples, their features and their thumbnails."""

    def load_example(example: ImageExample) -> Array:
        return load_photo(config.size, example.read_file(), Limits()).array

    device = module.head.centre.device
    session = None
    usable: list[ImageExample] = []
    features = torch.empty(len(examples), len(module.head.centre))
    thumbnails = torch.empty(len(examples), 3, THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    for batch in batched(load_examples(examples, load_example), BATCH_SIZE):
        rows = slice(len(usable), len(usable) + len(batch))
        usable += [example for example, _ in batch]
        images = torch.from_numpy(np.stack([array for _, array in batch]))
        thumbnails[rows] = functional.adaptive_avg_pool2d(images.float(), THUMBNAIL_SIDE)
        if session:
            with ThreadPoolExecutor(torch.get_num_threads()) as executor:
                inputs = ({"input": array[None]} for _, array in batch)
                outputs = executor.map(partial(session.run, ["pool"]), inputs)
            features[rows] = torch.from_numpy(np.concatenate([pool for (pool,) in outputs]))
            continue
        features[rows] = module(images.to(device))["pool"]  # in training mode, it calibrates
        module.eval()
        if config.quantised and device.type == "cpu":  # four times as fast as torch
            session = open_session(build_graph(module, config))
    return usable, features[: len(usable)], thumbnails[: len(usable)]


class HeadLearner(Learner[LinearHead]):
    """Ridge regression, which cross-validates a point above logistic regression on few photos."""

    def __init__(
        self, features: Tensor, targets: Array, outliers: Tensor, options: TrainingOptions
    ) -> None:
        super().__init__(targets, options)
        self.features = features
        self.outliers = outliers

    def iterate_batches(self, rows: Array) -> Iterator[tuple[Array, Tensor]]:
        yield rows, self.features[rows]

    @torch.no_grad()
    def train_network(self, split: Split, title: str, *, is_fold: bool) -> LinearHead:
        features = self.features[split.training]
        targets = self.targets[split.training]
        class_count = int(self.targets.max()) + 1
        one_hot = functional.one_hot(torch.from_numpy(targets), class_count).float()
        weights = one_hot @ torch.tensor(compute_class_weights(targets, class_count)).float()
        head = LinearHead(features.shape[1], class_count)
        head.centre = weights @ features / weights.sum()
        head.familiarity.prototypes = functional.normalize(one_hot.T @ features)
        points = functional.normalize(features - head.centre)
        outliers = functional.normalize(self.outliers - head.centre)  # their target logits are 0
        weighted = points.T * weights
        gram = weighted @ points + outliers.T @ outliers + RIDGE_PENALTY * torch.eye(len(weighted))
        solution = torch.linalg.solve(gram, weighted @ (one_hot - 1 / class_count))
        head.output.weight.copy_(solution.T * LOGIT_GAIN)
        head.output.bias.zero_()
        return head.eval()
