"""Train a TextCNN: assemble the corpus, and choose the architecture and the initial embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import JsonValue

from service.datasets.texts import LabelledText
from service.errors import InvalidError, ServiceError
from service.export.publish import TrainingResult
from service.models.textcnn.config import TextCNNConfig
from service.models.textcnn.module import TextCNN, quantise_weights
from service.preprocessing.limits import Limits
from service.preprocessing.specs import TextSpec
from service.preprocessing.tokenizer import Vocabulary, split_unicode_words
from service.preprocessing.transforms.text import TextTransform
from service.store.version import Manifest
from service.terminal import print_status
from service.training import splits
from service.training.cross_validation import train_and_validate
from service.training.loop import TrainingOptions
from service.training.text.corpus import OUTLIER, UNLABELLED, Corpus, make_duplicate_key
from service.training.text.distillation import Distillation
from service.training.text.learner import EmbeddingInit, TextLearner
from service.training.text.teacher import NO_TEACHER, load_teacher
from service.training.text.vocabulary import build_random_vocabulary, read_vocabulary

SUPERVISED_DEFAULTS = {"widths": (2, 3, 4), "filters": 100, "dropout": 0.5, "embedding_size": 96}
# Distilled embeddings need more dimensions. Fewer filters keep the inference cost about the same.
FEW_SHOT_DEFAULTS = {"widths": (2, 3), "filters": 64, "dropout": 0.1, "embedding_size": 160}
MANY_SHOT_DEFAULTS = {**FEW_SHOT_DEFAULTS, "widths": (2, 3, 4), "dropout": 0.3}
KNOWN_FRACTION_QUANTILE = 0.02
KNOWN_FRACTION_MARGIN = 0.7  # new texts have more unknown words than the training texts
MAX_EXTRA_CHARACTERS = 2_000  # of an unlabelled text or an outlier; the teacher truncates earlier


@dataclass(frozen=True)
class TextModelOptions:
    """None selects the default, which depends on whether there is a teacher."""

    widths: tuple[int, ...] | None = None
    filters: int | None = None
    hidden: int | None = None
    dropout: float | None = None
    mean: bool | None = None
    embedding_size: int | None = None
    embeddings: Path | None = None
    freeze_embeddings: bool = False
    teacher: str | None = None

    def build_config(
        self, defaults: dict[str, object], class_count: int = 2, token_count: int = 2
    ) -> TextCNNConfig:
        overrides = {key: value for key in defaults if (value := getattr(self, key)) is not None}
        mean = not self.embeddings if self.mean is None else self.mean
        sizes = {"classes": class_count, "vocabulary_size": token_count, "hidden": self.hidden}
        return TextCNNConfig.model_validate({**defaults, **overrides, **sizes, "mean": mean})


@dataclass(frozen=True)
class TextData:
    rows: Sequence[LabelledText]
    validation: Sequence[LabelledText] = ()
    unlabelled: Sequence[str] = ()
    outliers: Sequence[str] = ()


def _validate_inputs(data: TextData, model: TextModelOptions) -> None:
    """Raise now for input that would otherwise fail after minutes of training."""
    if model.freeze_embeddings and not model.embeddings:
        raise InvalidError("bad_flags", "--freeze-embeddings needs --embeddings.")
    if model.embeddings and model.teacher not in (None, NO_TEACHER):
        raise InvalidError("bad_flags", "--embeddings and --teacher are mutually exclusive.")
    if data.unlabelled and (model.embeddings or model.teacher == NO_TEACHER):
        raise InvalidError("bad_flags", "--unlabelled needs a teacher to label it.")
    model.build_config(SUPERVISED_DEFAULTS)
    transform = TextTransform(TextSpec(kind="unicode"), [], 1)
    for row in (*data.rows, *data.validation):
        try:
            transform.split_text(row.text, Limits())
        except ServiceError as error:
            raise InvalidError("bad_data", f"{row.location}: {error}") from error


def _drop_duplicates(texts: Sequence[str], labelled_keys: set[str]) -> list[str]:
    """Drop repeats, and duplicates of labelled texts, which would leak held-out rows."""
    by_key = {make_duplicate_key(text): text.strip()[:MAX_EXTRA_CHARACTERS] for text in texts}
    return [text for key, text in by_key.items() if key and key not in labelled_keys]


def _fit_text_spec(tokens: list[str], texts: Sequence[str]) -> TextSpec:
    """Lower the `unknown_words` threshold if valid texts have few whole words in the vocabulary."""
    vocabulary = Vocabulary(tokens, is_unicode=True)
    fractions = [vocabulary.encode_words(split_unicode_words(text))[1] for text in texts]
    threshold = float(np.quantile(fractions, KNOWN_FRACTION_QUANTILE)) * KNOWN_FRACTION_MARGIN
    threshold = min(round(threshold, 2), TextSpec().min_known_fraction)
    return TextSpec(kind="unicode", min_known_fraction=threshold)


def train_text(data: TextData, options: TrainingOptions, model: TextModelOptions) -> TrainingResult:
    _validate_inputs(data, model)
    rng = options.seed_generators()
    rows = [*data.rows, *data.validation]
    classes, targets = splits.encode_labels([row.label for row in rows])
    texts = [row.text for row in rows]
    keys = [make_duplicate_key(text) for text in texts]
    groups = splits.group_duplicates(keys)
    split = splits.make_split(targets, groups, rng, len(data.validation))
    corpus = Corpus()
    corpus.add_texts(texts, targets, np.array([row.certainty for row in rows]))
    training_texts = [texts[row] for row in split.training]
    outliers = _drop_duplicates(data.outliers, set(keys))
    outlier_rows = corpus.add_texts(outliers, OUTLIER)
    recipe: dict[str, JsonValue] = {"teacher": None, "outliers": len(outliers)}
    recipe["seed"] = options.seed
    defaults = SUPERVISED_DEFAULTS
    if model.embeddings:
        tokens, vectors = read_vocabulary(model.embeddings, training_texts + outliers)
        init = EmbeddingInit(tokens, vectors, is_from_file=True, is_frozen=model.freeze_embeddings)
        defaults = {**defaults, "embedding_size": vectors.shape[1]}
        recipe.update(embeddings=model.embeddings.name, frozen=model.freeze_embeddings)
    elif teacher := load_teacher(model.teacher, training_texts, options.device):
        phrase_rows = corpus.add_label_names(classes)
        unlabelled = _drop_duplicates(data.unlabelled, set(keys))
        unlabelled_rows = corpus.add_texts(unlabelled, UNLABELLED)
        training_rows = splits.oversample_rows(split.training, targets)
        source_rows = np.concatenate([training_rows, phrase_rows, unlabelled_rows, outlier_rows])
        embedding_size = model.build_config(FEW_SHOT_DEFAULTS).embedding_size
        distillation = Distillation(teacher, corpus, source_rows, embedding_size, rng)
        defaults = FEW_SHOT_DEFAULTS if distillation.is_few_shot else MANY_SHOT_DEFAULTS
        init = EmbeddingInit(distillation.tokens, distillation.embeddings, distillation)
        recipe.update(teacher=teacher.name, revision=teacher.revision, unlabelled=len(unlabelled))
    else:
        print_status("The network trains on the labelled examples only.")
        embedding_size = model.build_config(defaults).embedding_size
        init = EmbeddingInit(*build_random_vocabulary(training_texts + outliers, embedding_size))

    tokens = init.tokens
    config = model.build_config(defaults, len(classes), len(tokens))
    print_status(f"Texts: {len(rows):,}. Vocabulary: {len(tokens):,}. Device: {options.device}.")
    learner = TextLearner(corpus, len(rows), config, init, options)
    spec = _fit_text_spec(tokens, training_texts)
    manifest = Manifest(architecture=config, labels=classes, preprocessing=spec, recipe=recipe)
    result = train_and_validate(learner, split, groups, rows, manifest)
    result.vocabulary = tokens
    if not model.freeze_embeddings:
        assert isinstance(result.module, TextCNN)
        assert isinstance(manifest.architecture, TextCNNConfig)
        manifest.architecture = quantise_weights(result.module, manifest.architecture)
    return result
