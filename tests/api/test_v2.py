import base64

import numpy as np
import pytest
import requests
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from service.api.views.v2 import JSON_LENGTH_HEADER


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def make_input_tensor(items, name="input", **options):
    tensor = triton.InferInput(name, [len(items)], "BYTES")
    return tensor.set_data_from_numpy(np.array(items, object), **options)


def test_triton_client_reads_health_and_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("digits", "1")
    assert not client.is_model_ready("digits", "3")
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data", "classification"]
    assert client.get_model_metadata("digits")["outputs"][1]["shape"] == [-1, 10]


def test_binary_tensors_match_classify_endpoint(client, image, seven):
    result = client.infer("digits", [make_input_tensor([seven, seven])])
    expected = image(seven).json()["probabilities"]
    assert result.as_numpy("label").tolist() == [b"7", b"7"]
    assert result.as_numpy("uncertain").tolist() == [False, False]
    np.testing.assert_allclose(
        result.as_numpy("probabilities")[1], [*map(expected.get, sorted(expected))]
    )


def test_json_tensors_with_requested_outputs(client):
    result = client.infer(
        "sentiment",
        [make_input_tensor(["très wonderful", "awful"], binary_data=False)],
        model_version="1",
        outputs=[triton.InferRequestedOutput("label", binary_data=False)],
        request_id="a1",
    ).get_response()
    assert (result["id"], result["model_version"]) == ("a1", "1")
    assert [output["data"] for output in result["outputs"]] == [["positive", "negative"]]


def test_json_tensor_accepts_base64_image(server, seven):
    data = [base64.b64encode(seven).decode()]
    body = {"inputs": [{"name": "input", "datatype": "BYTES", "shape": [1], "data": data}]}
    payload = requests.post(f"{server.url}/v2/models/digits/infer", json=body).json()
    assert payload["outputs"][0]["data"] == ["7"]


def test_input_tensor_name_is_ignored(client):
    assert (
        client.infer("sentiment", [make_input_tensor(["good"], "input-0")]).as_numpy("label")
        == b"positive"
    )


def test_class_count_returns_top_k(client, seven):
    output = triton.InferRequestedOutput("probabilities", class_count=2)
    result = client.infer("digits", [make_input_tensor([seven])], outputs=[output]).as_numpy(
        "probabilities"
    )
    assert result.shape == (1, 2)
    probability, index, label = result[0, 0].decode().split(":")
    assert (float(probability) > 0.9, index, label) == (True, "7", "7")


def test_config_has_fields_required_by_perf_analyzer(client):
    config = client.get_model_config("digits")
    assert config["max_batch_size"] == 0
    assert config["input"] == [{"name": "input", "data_type": "TYPE_STRING", "dims": [-1]}]


def test_wrong_binary_data_size_is_rejected(server):
    body, length = triton.InferenceServerClient.generate_request_body([make_input_tensor(["good"])])
    url, headers = f"{server.url}/v2/models/sentiment/infer", {JSON_LENGTH_HEADER: str(length)}
    assert requests.post(url, body, headers=headers).ok
    response = requests.post(url, body.replace(b'_size":8', b'_size":9'), headers=headers)
    assert response.json()["code"] == "bad_tensor"


def test_item_error_includes_item_index(client, seven):
    with pytest.raises(InferenceServerException, match=r"Item 1: .*PDF"):
        client.infer("digits", [make_input_tensor([seven, b"%PDF"])])


@pytest.mark.parametrize("path", ["live", "ready"])
def test_health_responses_have_fields_required_by_kserve(server, path):
    assert requests.get(f"{server.url}/v2/health/{path}").json() == {"live": True, "ready": True}
