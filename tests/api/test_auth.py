import pytest
import requests

from benchmarks.servers import Replica

ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def secured_server(tmp_path_factory):
    key_file = tmp_path_factory.mktemp("keys") / "keys.txt"
    key_file.write_text("\ufeff# rotated in spring\r\nfrom-file \r\n\r\n")
    with Replica(api_keys="one, two", api_keys_file=key_file, cors_origins=ORIGIN) as server:
        yield server


def post_text(server, **headers):
    return requests.post(f"{server.url}/classify/text", json={"text": "good"}, headers=headers)


@pytest.mark.parametrize("header", ["Bearer one", "bearer two", "Bearer from-file"])
def test_configured_key_is_accepted(secured_server, header):
    assert post_text(secured_server, Authorization=header).status_code == 200


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer on", "Basic one", "Bearer é"])
def test_invalid_credentials_are_rejected(secured_server, header):
    response = post_text(secured_server, Authorization=header)
    assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")


def test_only_probes_and_pages_are_public(secured_server):
    for path in "/healthz", "/readyz", "/v2/health/ready", "/", "/docs", "/openapi.json":
        assert secured_server.get_status(path) == 200
    for path in "/models", "/models/digits", "/metrics", "/v2", "/v2/models/digits/ready":
        assert secured_server.get_status(path) == 401
    assert "from-file" not in secured_server.read_output()


def test_cors_allows_only_configured_origins(secured_server, server):
    allow_origin = "Access-Control-Allow-Origin"
    preflight = requests.options(f"{secured_server.url}/classify/text", headers={"Origin": ORIGIN})
    assert (preflight.status_code, preflight.headers[allow_origin]) == (200, ORIGIN)
    assert post_text(secured_server, Origin=ORIGIN).headers[allow_origin] == ORIGIN
    assert allow_origin not in post_text(secured_server, Origin="https://other.example").headers
    assert allow_origin not in post_text(server, Origin=ORIGIN).headers
