"""Every command, with only the packages of deploy/requirements-cpu.txt importable."""

import json
import re
import shutil
import subprocess
import sys
from importlib import metadata

import pytest

from benchmarks.servers import CONVSERVE, ROOT
from service.cli.main import COMMANDS

TRAINING_PACKAGES = {"torch", "torchvision", "onnx", "onnxscript", "transformers", "openpyxl"}
HELP_COMMANDS = [
    *("", "serve", "evaluate", "predict", "train", "models"),
    *(f"train {name}" for name in ("image", "number", "text")),
    *(f"models {name}" for name in ("list", "show", "activate", "import")),
]
SERVING_COMMANDS = [
    "evaluate sentiment texts.csv",
    "evaluate digits images",
    "evaluate numbers images",
    "predict sentiment texts.csv",
    "predict digits images",
    "models list",
    "models show digits",
    "models activate digits 1 --store store",
    *(f"{command} --help" for command in HELP_COMMANDS),
]
DESTINATION = "--name new --store store"
INSTALL_HINTS = {
    f"train image images {DESTINATION}": "make install",
    f"train number images {DESTINATION}": "make install",
    f"train text texts.csv {DESTINATION}": "make install",
    f"models import texts.csv --labels a,b {DESTINATION}": "make install",
    "evaluate sentiment texts.xlsx": "make install",
    "predict sentiment texts.xlsx": "make install",
    "evaluate sentiment texts.csv --plot report.png": "plots",
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cpu")
    (directory / "texts.csv").write_text("text,label\nwonderful,positive\nawful,negative\n")
    shutil.make_archive(directory / "texts", "zip", ROOT / "examples", "seven.png")
    (directory / "texts.zip").rename(directory / "texts.xlsx")
    (directory / "images/7").mkdir(parents=True)
    shutil.copy(ROOT / "examples/seven.png", directory / "images/7")
    requirements = (ROOT / "deploy/requirements-cpu.txt").read_text()
    distributions = re.findall(r"^[\w.-]+(?===)", requirements, re.MULTILINE)
    paths = (path for name in distributions for path in metadata.files(name))
    request = {
        "packages": sorted({path.parts[0].partition(".")[0] for path in paths}),
        "commands": {command: command.split() for command in [*SERVING_COMMANDS, *INSTALL_HINTS]},
    }
    process = subprocess.run(
        [sys.executable, ROOT / "tests/cli/restricted_imports.py"],
        input=json.dumps(request),
        cwd=directory,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize("command", SERVING_COMMANDS)
def test_serving_commands_import_no_training_package(results, command):
    result = results[command]
    assert result["status"] == 0, result["stderr"]
    assert result["stdout"]
    assert TRAINING_PACKAGES.isdisjoint(result["blocked_imports"])


@pytest.mark.parametrize(("command", "hint"), INSTALL_HINTS.items())
def test_a_missing_package_gives_a_one_line_install_hint(results, command, hint):
    result = results[command]
    assert result["status"] == 1
    (line,) = result["stderr"].splitlines()
    assert hint in line
    assert result["blocked_imports"][-1] in line


def test_help_imports_no_command_and_lists_their_summaries(convserve):
    command = [sys.executable, "-X", "importtime", CONVSERVE, "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "numpy" not in process.stderr
    for name, summary in COMMANDS.items():
        assert summary in process.stdout
        assert summary in convserve(name, "--help").stdout
