import subprocess
import sys

from service.store.catalog import Store

# Prints a line in the middle of publishing, and continues when it reads one.
PUBLISHER = """
import sys
from pathlib import Path
from types import SimpleNamespace
from service.store.catalog import Store

def write_files(directory, card):
    (directory / "README.md").write_text(card)
    input("writing\\n")

artifacts = SimpleNamespace(manifest=SimpleNamespace(kind="text"), write_files=write_files)
Store(Path(sys.argv[1])).publish_version("mine", artifacts, "card")
"""


def start_publisher(root):
    command = [sys.executable, "-c", PUBLISHER, root]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline() == b"writing\n"
    return process


def test_the_draft_of_a_killed_run_is_deleted_but_not_that_of_a_live_run(tmp_path):
    (user_directory := tmp_path / "mine/.notes").mkdir(parents=True)
    with start_publisher(tmp_path) as killed, start_publisher(tmp_path) as live:
        killed.kill()
        killed.wait()
        Store(tmp_path).check_writable("other")
        live.communicate(b"\n")
    assert (tmp_path / "mine/1/README.md").read_text() == "card"
    assert sorted(tmp_path.glob("*/*")) == [user_directory, tmp_path / "mine/1"]


def test_any_later_run_deletes_the_draft_of_a_killed_run(tmp_path):
    with start_publisher(tmp_path) as killed:
        killed.kill()
    assert list(tmp_path.glob("mine/.*"))
    Store(tmp_path).check_writable("other")
    assert list(tmp_path.rglob("*")) == [tmp_path / "mine"]
