"""Train the sign U-Net and the `digits` model, and publish the model to a store."""

from pathlib import Path
from unittest import mock

import click
import torch

from recipes.digits import lenet
from recipes.digits.datasets import BatchSource, Dataset, DatasetBuilder, LabelledImage
from recipes.digits.glyphs import GlyphSampler, read_european_scans, read_printed_cells
from recipes.digits.signs import SignSampler
from recipes.digits.unet_training import build_unet_graph
from service.datasets.images import read_idx
from service.export.publish import TrainingResult, publish_model
from service.preprocessing.decoding.decoder import decode_image
from service.preprocessing.limits import Limits
from service.preprocessing.segmentation import unet
from service.preprocessing.transforms.image import ImageTransform
from service.runtime import allocator
from service.store.catalog import Store
from service.store.version import Manifest
from service.terminal import print_status
from service.training.image.preprocessing_choice import SPECS
from service.training.loop import TrainingOptions

CROPS_PER_CELL = 12
VALIDATION_FRACTION = 1 / 12  # of MNIST's training split


def decode_images(labelled_files: list[tuple[bytes, int]]) -> list[LabelledImage]:
    return [(decode_image(file, Limits()).pixels, digit) for file, digit in labelled_files]


def build_datasets(
    data_directory: Path, signs: SignSampler, scene_count: int
) -> tuple[list[BatchSource], Dataset]:
    """Return LeNet's training sources and its validation set."""
    builder = DatasetBuilder(signs, ImageTransform(SPECS["sign"], 1))
    images, labels = read_idx(data_directory / "mnist", "train")
    mnist = list(zip(images, labels.tolist(), strict=True))
    validation_count = max(1, round(len(mnist) * VALIDATION_FRACTION))
    scans = decode_images(read_european_scans(data_directory, held_out=False))
    cells = decode_images(read_printed_cells(data_directory, held_out=False))
    print_status("Preparing LeNet's inputs.")
    sources = [
        BatchSource(builder.preprocess_images(mnist[:-validation_count]), items_per_batch=60),
        BatchSource(builder.preprocess_images(scans), items_per_batch=6),
        BatchSource(builder.generate_crops(cells, CROPS_PER_CELL), items_per_batch=3),
        BatchSource(builder.generate_clean_digits(scene_count // 2), items_per_batch=11),
        BatchSource(builder.generate_scenes(scene_count), items_per_batch=26),
        BatchSource(builder.generate_clean_letters(scene_count // 2), items_per_batch=14),
        BatchSource(builder.generate_clean_outliers(scene_count // 3), items_per_batch=8),
    ]
    return sources, builder.preprocess_images(mnist[-validation_count:])


@click.command(help=__doc__)
@click.argument("data_directory", type=click.Path(exists=True, path_type=Path))
@click.argument("store_directory", type=click.Path(path_type=Path))
@click.option(
    "--fonts", "font_directory", type=click.Path(path_type=Path), default="/usr/share/fonts"
)
@click.option(
    "--unet",
    "unet_path",
    type=click.Path(dir_okay=False, path_type=Path),
    default=unet.SIGN_GRAPH,
    help="ONNX file of the sign U-Net, trained if it does not exist. Default: the packaged one.",
)
@click.option("--unet-scenes", "unet_scene_count", default=120_000, help="U-Net training scenes.")
@click.option("--unet-epochs", "unet_epoch_count", default=8, help="U-Net training epochs.")
@click.option("--scenes", "scene_count", default=60_000, help="LeNet training scenes.")
@click.option("--steps", "step_count", default=100_000, help="LeNet training steps.")
def main(
    data_directory: Path,
    store_directory: Path,
    font_directory: Path,
    unet_path: Path,
    unet_scene_count: int,
    unet_epoch_count: int,
    scene_count: int,
    step_count: int,
) -> None:
    def create_sign_sampler(seed: int) -> SignSampler:
        rng = TrainingOptions(seed=seed).seed_generators()
        return SignSampler(GlyphSampler(data_directory, rng), font_directory)

    if not unet_path.exists():
        graph = build_unet_graph(create_sign_sampler(seed=0), unet_scene_count, unet_epoch_count)
        unet_path.write_bytes(graph)
    signs = create_sign_sampler(seed=1)
    # LeNet must be trained on the output of the U-Net that it will be served with.
    with mock.patch.object(unet, "SIGN_GRAPH", unet_path):
        sources, validation = build_datasets(data_directory, signs, scene_count)
    item_count = sum(len(source.dataset.targets) for source in sources)
    manifest = Manifest(
        architecture=lenet.CONFIG,
        labels=list("0123456789"),
        preprocessing=SPECS["sign"],
        data=["mnist", "european", "printed-cells", "generated"],
        recipe={"items": item_count, "steps": step_count},
    )
    network = lenet.train_lenet(sources, step_count)
    lenet.calibrate_manifest(manifest, network, validation)
    version = publish_model(Store(store_directory), "digits", TrainingResult(network, manifest))
    click.echo(f"Published digits version {version}: {manifest.scores}")


if __name__ == "__main__":
    allocator.enable_buffer_reuse()
    torch.set_flush_denormal(True)  # weight decay produces denormals, which slow every step
    main()
