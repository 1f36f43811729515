import numpy as np
import pytest
import torch

from service.training.text.corpus import Corpus, Splicer, make_duplicate_key


def test_the_duplicate_key_ignores_only_case_spacing_and_punctuation():
    assert make_duplicate_key("Where's my  PARCEL?") == make_duplicate_key("where’s my parcel")
    assert make_duplicate_key("😀") != make_duplicate_key("😡")


def test_labels_that_consist_of_words_become_phrases():
    corpus = Corpus()
    corpus.add_label_names(["card_arrival", "7", "PlayMusic", "a", "体育"])
    assert corpus.texts == ["card arrival", "Play Music", "体育"]
    assert corpus.labels.tolist() == [0, 2, 4]


@pytest.mark.parametrize("text", ["Thẻ của tôi bị mất rồi?", "บัตรของฉันหาย", "アラームを消して"])
def test_splices_keep_the_text_as_written(text, rng, monkeypatch):
    for name in "DROP_RATE", "NEIGHBOUR_SWAP_RATE", "RANDOM_SWAP_RATE":
        monkeypatch.setattr(f"service.training.text.corpus.{name}", 0)
    tokens = ["<pad>", "<unk>", "บัตร", "アラーム"]
    corpus = Corpus()
    rows = corpus.add_texts([f"<p>{text}</p>"], 0)
    Splicer(tokens, torch.eye(4), np.full(4, 2)).add_splices(corpus, rows, 100, rng)
    splices = set(corpus.texts[1:])
    cuts = range(len(text))
    assert text in splices
    assert splices <= {text[:end] + text[start:] for end in cuts for start in cuts}
