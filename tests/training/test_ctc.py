import torch

from service.preprocessing.numerals import ALPHABET
from service.training.number.ctc import compute_fine_tuning_loss


def make_confident_logits(columns):
    classes = torch.tensor([[ALPHABET.index(character) for character in columns]])
    return 20.0 * torch.nn.functional.one_hot(classes, len(ALPHABET)).transpose(1, 2)


def test_an_omitted_separator_has_no_loss_unless_the_base_model_disagrees():
    with_point = make_confident_logits("12.50")
    without_point = make_confident_logits("12_50")
    assert compute_fine_tuning_loss(with_point, with_point, ["1250"]) < 0.01
    assert compute_fine_tuning_loss(without_point, without_point, ["1250"]) < 0.01
    assert compute_fine_tuning_loss(without_point, with_point, ["1250"]) > 10
    assert compute_fine_tuning_loss(without_point, without_point, ["12.50"]) > 10
