import numpy as np
import pytest
import torch

from recipes.numbers.__main__ import STAGES, initialise_network, train_network
from recipes.numbers.alignment import BLANK_INDEX, align_line, compute_aligned_loss
from recipes.numbers.dataset import generate_shard
from recipes.numbers.texts import derive_label
from service.inference.model import Model
from service.models.sliding_lenet.config import COLUMN_WIDTH
from service.preprocessing.numerals import ALPHABET, is_number
from service.preprocessing.segmentation.grey_line import convert_to_input
from service.store.catalog import Store
from service.tasks.ctc_decoder import decode_logits
from service.training.loop import TrainingOptions


@pytest.fixture
def groups(data_directory):
    return generate_shard(data_directory, data_directory, STAGES[-1].mix, 150, 0)


def test_line_labels_agree_with_the_shipped_model(groups):
    engine = Model(Store().locate_version("numbers")).engine
    is_correct = []
    for inks, texts, emission_masks in groups:
        assert emission_masks.shape[1:] == (len(ALPHABET), inks.shape[-1] // COLUMN_WIDTH)
        for (logits,), text in zip(
            engine.forward(convert_to_input(inks[:, None])), texts, strict=True
        ):
            if is_number(text):
                is_correct.append(decode_logits(logits[:, 0]).hypotheses[0].text == text)
    assert np.mean(is_correct) > 0.7


def test_training_lowers_the_loss(groups):
    group = max(groups, key=lambda each: len(each.texts))
    network = initialise_network()

    def compute_loss():
        logits = network(torch.from_numpy(convert_to_input(group.inks[:, None])))["output"][:, :, 0]
        return compute_aligned_loss(logits, group.texts, torch.from_numpy(group.emission_masks))

    initial_loss = compute_loss()
    train_network(network, [group], STAGES[0]._replace(epoch_count=12), 64, TrainingOptions())
    assert compute_loss() < initial_loss / 2


def test_label_keeps_one_gap_between_digits_and_no_currency_symbol():
    assert derive_label("$ 12  34 kg") == ("12 34??", [2, 3, 4, 6, 7, 9, 10])


def test_aligned_loss_penalises_a_character_emitted_outside_its_span():
    ink = np.zeros((32, 16 * COLUMN_WIDTH), np.uint8)
    line = align_line(ink, "7", np.array([[2, 6]]) * COLUMN_WIDTH)

    def compute_loss(emission_column):
        logits = torch.zeros(1, len(ALPHABET), 16)
        logits[0, BLANK_INDEX] = 10
        logits[0, ALPHABET.index("7"), emission_column] = 20
        return compute_aligned_loss(logits, ["7"], torch.from_numpy(line.emission_mask[None]))

    assert compute_loss(emission_column=4) < 0.1
    assert compute_loss(emission_column=12) > 10
