import torch

from recipes.muon import orthogonalise_matrix


def test_orthogonalisation_moves_singular_values_close_to_one():
    torch.manual_seed(0)
    matrix = torch.randn(16, 60) * torch.logspace(-1, 0, 16)[:, None]
    assert torch.linalg.svdvals(orthogonalise_matrix(matrix)).sub(1).abs().max() < 0.35
