import requests


def test_models_are_listed_and_described(server):
    models = requests.get(f"{server.url}/models").json()["models"]
    assert [model["name"] for model in models if model["default"]] == ["digits", "sentiment"]
    digits = requests.get(f"{server.url}/models/digits").json()
    assert (digits["parameters"], digits["versions"]) == (61_706, [1, 2])
    assert digits["layers"][3] == {
        "layer": "conv2",
        "shape": [16, 10, 10],
        "parameters": 2416,
        "kernel": 5,
        "stride": 1,
        "padding": 0,
        "receptive_field": 14,
    }


def test_unknown_path_and_wrong_method_are_rejected(server):
    assert requests.get(f"{server.url}/nothing").json()["code"] == "not_found"
    response = requests.get(f"{server.url}/classify/text")
    assert (response.status_code, response.headers["Allow"]) == (405, "OPTIONS, POST")
