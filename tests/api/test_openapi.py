import subprocess
import sys
from pathlib import Path

import requests
from openapi_spec_validator import OpenAPIV31SpecValidator

CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_schema_conformance"
)


def test_document_is_valid_and_request_examples_succeed(server):
    document = requests.get(f"{server.url}/openapi.json").json()
    OpenAPIV31SpecValidator(document).validate()
    for name, path in (
        ("ImageRequest", "/classify/image"),
        ("TextRequest", "/classify/text"),
        ("InferRequest", "/v2/models/sentiment/infer"),
    ):
        (example,) = document["components"]["schemas"][name]["examples"]
        assert requests.post(server.url + path, json=example).status_code == 200


def test_error_examples_match_their_status(server):
    paths = requests.get(f"{server.url}/openapi.json").json()["paths"]
    examples = {
        (path, int(status)): media["example"]
        for path, operations in paths.items()
        for operation in operations.values()
        for status, response in operation["responses"].items()
        for media in response["content"].values()
        if status != "200"
    }
    assert all(example["status"] == status for (_, status), example in examples.items())
    assert {status for path, status in examples if path == "/readyz"} == {503}
    assert {status for path, status in examples if path == "/classify/image"} > {413, 415, 422}


def test_schemathesis_finds_no_undocumented_response(server, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    command += ["--url", server.url, "--checks", CHECKS, "--seed", "1", "--max-examples", "20"]
    command += ["--phases", "examples,coverage,fuzzing"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-5000:]
