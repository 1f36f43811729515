import io
import tarfile
from random import Random

import pytest
from click.testing import CliRunner

from recipes.sentiment import augmentation, non_english
from recipes.sentiment.__main__ import BASE_VERSION, main
from recipes.sentiment.corpus import build_corpus
from recipes.sentiment.datasets import WRITTEN_DIRECTORY, Datasets
from recipes.sentiment.network import SentimentNetwork
from recipes.sentiment.templates import TemplateGenerator
from service.local import Classifier
from service.preprocessing.tokenizer import split_words
from service.store.catalog import Store
from service.store.version import read_artifacts

NOUNS = ["phone", "soup", "film", "hotel", "cable", "waiter", "book", "chair", "game", "shoe"]
SENTENCES = [
    (f"{determiner} {noun} {verb} {adjective} .", sign)
    for determiner in ("the", "my", "our")
    for noun in NOUNS
    for verb in ("is", "was")
    for adjective, sign in (("great", 1), ("awful", -1), ("blue", 0))
]


def write_archive(path, tables):
    with tarfile.open(path, "w:xz") as archive:
        for name, rows in tables.items():
            content = "\n".join(rows).encode()
            member = tarfile.TarInfo(f"tables/{name}.csv")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


@pytest.fixture
def data_directory(tmp_path):
    sst_directory = tmp_path / "text/sst2"
    sst_directory.mkdir(parents=True)
    lines = [f"{int(sign > 0)} {text}\n" for text, sign in SENTENCES if sign]
    splits = {
        "train": lines[20:],
        "phrases.train.derived": lines,
        "dev": lines[:10],
        "test": lines[10:20],
    }
    for suffix, split_lines in splits.items():
        (sst_directory / f"stsa.binary.{suffix}").write_text("".join(split_lines))
    label_by_sign = {-1: "negative", 0: "neutral", 1: "positive"}
    tables = {
        "dynasent": [
            "text,label",
            *(f"so {text},{label_by_sign[sign]}" for text, sign in SENTENCES),
        ],
        "products": [
            "id,text,rating",
            *(
                f"{index % 30}_{index},and {text},{2 * sign}"
                for index, (text, sign) in enumerate(SENTENCES)
            ),
        ],
    }
    write_archive(tmp_path / "text/opinions.tar.xz", tables)
    reviews = [f"{text} Really.,{label_by_sign[sign]}" for text, sign in SENTENCES if sign]
    tweets = [f"@al {noun} {index} zorbly,positive" for noun in NOUNS for index in range(30)]
    rows_by_name = {"tweets": tweets, "films": reviews, "apps": ["Crashes hourly,negative"]}
    tables = {name: ["text,label", *rows] for name, rows in rows_by_name.items()}
    write_archive(tmp_path / "text/reviews.tar.xz", tables)
    return tmp_path


@pytest.fixture(autouse=True)
def reduce_sizes(monkeypatch):
    monkeypatch.setattr(non_english, "LANGUAGES", ["fr"])
    monkeypatch.setattr(non_english, "WORDS_PER_LANGUAGE", 500)
    monkeypatch.setattr(augmentation, "MAX_WORD_RANK", 500)


@pytest.mark.filterwarnings("error::DeprecationWarning:recipes")
def test_recipe_keeps_the_base_answers_and_adds_words_of_the_tweets(data_directory, tmp_path):
    store = tmp_path / "store"
    arguments = [
        str(data_directory),
        str(store),
        f"--written-directory={tmp_path}",
        "--scale=0.002",
    ]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    texts = ["Your soup was great.", "I can&#39;t recommend it.", "Zorbly"]
    positive, negative, new_word = Classifier("sentiment", store=store).classify_all(texts)
    assert positive["version"] > int(Store().locate_version("sentiment").name)
    assert (positive["label"], negative["label"]) == ("positive", "negative")
    assert new_word.get("uncertain_reason") != "unknown_words"


def test_corpus_excludes_held_out_sentences_and_app_reviews(data_directory):
    datasets = Datasets(data_directory, written_directory=data_directory)
    teacher = SentimentNetwork(
        read_artifacts(Store().locate_version("sentiment", BASE_VERSION)), []
    )
    held_out = datasets.sst_test + datasets.validation.sentences["sst"] + datasets.app_test
    corpus = build_corpus(datasets, teacher, scale=0.02)
    held_out_words = {tuple(split_words(example.text)) for example in held_out}
    assert held_out_words.isdisjoint(tuple(split_words(example.text)) for example in corpus)


def test_written_reviews_parse(data_directory):
    assert len(Datasets(data_directory, WRITTEN_DIRECTORY).training.reviews["written"]) > 400


def test_templates_expand_completely():
    generator = TemplateGenerator(Random(0))
    for sign in (-1, 1) * 500:
        for example in (
            generator.generate_sentence(sign),
            generator.generate_hard_sentence(sign),
            generator.generate_rating(),
        ):
            assert set(example.text).isdisjoint("{}<>")
