import numpy as np
import torch

from service.export.publish import TrainingResult, build_artifacts
from service.inference.engines.onnx_engine import OnnxEngine
from service.models.textcnn.config import TextCNNConfig
from service.models.textcnn.module import TextCNN, quantise_weights
from service.preprocessing.specs import TextSpec
from service.store.version import Manifest

CONFIG = TextCNNConfig(vocabulary_size=50, embedding_size=32, widths=(3,), filters=16)


def test_quantisation_error_is_small_for_any_column_scales():
    torch.manual_seed(0)
    module = TextCNN(CONFIG).eval()
    ids = torch.randint(50, (200, 20))
    scales = torch.logspace(-2, 2, 32)
    module.embedding.weight.data *= scales
    module.conv3.weight.data /= scales[:, None]
    expected = module(ids)["output"]
    quantise_weights(module, CONFIG)
    assert 0 < (module(ids)["output"] - expected).abs().max() < 0.03 * expected.abs().max()
    assert not module(torch.zeros(1, 3).long())["embedding"].any()  # padding stays zero


def test_the_largest_integers_do_not_overflow():
    module = TextCNN(CONFIG).eval()
    module.embedding.weight.data.fill_(1)
    module.conv3.weight.data.fill_(0.01)
    config = quantise_weights(module, CONFIG)
    manifest = Manifest(architecture=config, labels=["a", "b"], preprocessing=TextSpec())
    artifacts = build_artifacts(TrainingResult(module, manifest, list(map(str, range(50)))))
    assert b"MatMulInteger" in artifacts.fast_graph
    ((logits,),) = OnnxEngine(artifacts).forward([np.arange(1, 9)])
    np.testing.assert_allclose(
        logits, module(torch.arange(1, 9)[None])["output"][0].data, atol=1e-5
    )
