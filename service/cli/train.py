"""`convserve train`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from service.cli import flags
from service.cli.flags import EXISTING_PATH, build_from_options
from service.cli.publishing import publish_result
from service.datasets.records import TableFormat
from service.datasets.texts import read_rows, read_texts

if TYPE_CHECKING:
    from service.export.publish import TrainingResult
    from service.training.loop import TrainingOptions

training_flags = flags.combine_options(
    click.option(
        "--epochs",
        type=flags.POSITIVE_INT,
        help="Default: 20 for images and 8 for text. A small dataset gets more, up to 250: "
        "enough for 2,000 steps on images, or 500 on text. Few-shot text gets 6.",
    ),
    click.option("--seed", type=click.IntRange(0, 2**32), default=0),
    click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto"),
)
report_flag = click.option("--report", type=flags.OUTPUT_FILE, help="A CSV of label errors.")


def _configure_training(epochs: int | None, seed: int, device: str, **_: Any) -> "TrainingOptions":
    import torch
    from loky import cpu_count

    from service.runtime.devices import detect_devices
    from service.training.loop import TrainingOptions

    torch.set_num_threads(min(torch.get_num_threads(), cpu_count()))  # torch ignores CPU quotas
    return TrainingOptions(epochs, seed, detect_devices(device)[0])


@click.group()
def train() -> None:
    """Train a model on your data and publish it."""


@train.command()
@click.argument("data", nargs=-1, required=True, type=flags.PATH)
@publish_result("image")
@training_flags
@report_flag
@click.option(
    "--preprocessing",
    type=click.Choice(["auto", "sign", "ink", "resize"]),
    default="auto",
    help="sign segments one handwritten character, without an enclosing box or circle; "
    "ink keeps those; resize scales the whole image. Each selects LeNet.",
)
@click.option(
    "--backbone",
    envvar="CONVSERVE_BACKBONE",
    show_envvar=True,
    help="A pretrained network: a timm name, a directory, or `none` for LeNet. Default: "
    "tf_efficientnetv2_s.in21k for photos. mobilenetv3_large_100.ra_in1k is 7 times as fast.",
)
@flags.pooling
@click.option("--outliers", type=flags.DIRECTORY, help="Images of no class, to flag as uncertain.")
def image(data: tuple[Path, ...], **options: Any) -> "TrainingResult":
    """Train on images: a pretrained backbone for photos, and LeNet for signs and small images.

    DATA is a directory with a subdirectory for each class, a directory of IDX files, or `mnist` or
    `fashion-mnist`, which torchvision downloads.
    """
    from service.training.image.trainer import train_image

    model_options = (options[name] for name in ("preprocessing", "pooling", "outliers", "backbone"))
    return train_image(data, _configure_training(**options), *model_options)


@train.command()
@click.argument("data", nargs=-1, required=True, type=flags.PATH)
@publish_result("image")
@training_flags
def number(data: tuple[Path, ...], **options: Any) -> "TrainingResult":
    """Fine-tune the shipped `numbers` model on images of multi-digit numbers.

    DATA is a directory with the images and a labels.csv that has the columns `file` and `label`.
    Labels may omit points, commas and minus signs. The default is up to 100 epochs.
    """
    from service.training.number.trainer import train_number

    return train_number(data, _configure_training(**options))


@train.command()
@click.argument("data", nargs=-1, required=True, type=EXISTING_PATH)
@publish_result("text")
@training_flags
@report_flag
@flags.table_format
@click.option("--certainty-column", help="The probability that each label is correct, from 0 to 1.")
@click.option("--validation", type=EXISTING_PATH, help="Default: cross-validate, or hold out 10%.")
@click.option(
    "--teacher",
    envvar="CONVSERVE_TEACHER",
    show_envvar=True,
    help="A sentence encoder to distil: a Hugging Face name, a directory, or `none`. "
    "Default: all-MiniLM-L6-v2 for English, or else paraphrase-multilingual-MiniLM-L12-v2.",
)
@click.option("--unlabelled", type=EXISTING_PATH, help="In-domain texts for the teacher to label.")
@click.option("--outliers", type=EXISTING_PATH, help="Texts of no class, to flag as uncertain.")
@click.option(
    "--widths", type=flags.make_list_type(int), help="Kernel widths. Default: 2,3,4; few-shot 2,3."
)
@click.option("--filters", type=flags.POSITIVE_INT, help="Per width. Default: 64; no teacher 100.")
@click.option("--hidden", type=flags.POSITIVE_INT, help="Add a hidden layer of this size.")
@click.option(
    "--dropout",
    type=click.FloatRange(0, 1, max_open=True),
    help="Default: 0.3; few-shot 0.1; without a teacher 0.5.",
)
@click.option(
    "--mean/--no-mean",
    default=None,
    help="Use the mean embedding as a feature, and to flag out-of-distribution text. "
    "Default: yes, except with --embeddings.",
)
@click.option(
    "--embedding-size",
    type=flags.POSITIVE_INT,
    help="Default: 160; without a teacher 96; with --embeddings, their size.",
)
@click.option("--embeddings", type=flags.FILE, help="GloVe or word2vec text, instead of a teacher.")
@click.option("--freeze-embeddings", is_flag=True, help="Do not update the word vectors.")
def text(data: tuple[Path, ...], **options: Any) -> "TrainingResult":
    """Train TextCNN on sentences.

    DATA is a table with the columns `text` and `label`, or a directory with a subdirectory of .txt
    files for each class. Few-shot means a teacher, and up to 50 examples per class.
    """
    table_format = build_from_options(TableFormat, options)
    rows = read_rows(data, table_format)
    table_format = replace(table_format, certainty_column=None)  # only DATA has that column
    validation_rows = read_rows([path], table_format) if (path := options["validation"]) else []
    unlabelled_texts = read_texts(path, table_format) if (path := options["unlabelled"]) else []
    outlier_texts = read_texts(path, table_format) if (path := options["outliers"]) else []
    # Importing torch takes seconds, so errors in the files are reported first.
    from service.training.text.trainer import TextData, TextModelOptions, train_text

    text_data = TextData(rows, validation_rows, unlabelled_texts, outlier_texts)
    model_options = build_from_options(TextModelOptions, options)
    result = train_text(text_data, _configure_training(**options), model_options)
    result.manifest.data = [path.name for path in data]
    return result
