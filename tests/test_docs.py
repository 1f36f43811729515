"""The README's examples run, and the manual matches the code."""

import os
import re
import subprocess
from pathlib import Path

from benchmarks.servers import CONVSERVE, ROOT
from service.settings import Settings


def extract_code_blocks(language, server):
    readme = (ROOT / "README.md").read_text().replace("localhost:8000", f"127.0.0.1:{server.port}")
    return re.findall(rf"```{language}\n(.*?)```", readme, re.DOTALL)


def test_readme_commands_print_the_documented_output(server, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    env = {**os.environ, "PATH": f"{Path(CONVSERVE).parent}:{os.environ['PATH']}"}
    examples = re.findall(
        r"^\$ (.*)\n(.*)", "".join(extract_code_blocks("console", server)), re.MULTILINE
    )
    assert len(examples) == 5
    for command, expected in examples:
        result = subprocess.run(
            command, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True
        )
        pattern = ".*".join(map(re.escape, expected.split("...")))
        assert re.fullmatch(pattern, result.stdout.strip(), re.DOTALL), result


def test_readme_python_examples_run(server, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    for code in extract_code_blocks("python", server):
        exec(code)
    assert re.findall(r"'label': '(\w+)'", capsys.readouterr().out) == [
        "positive",
        "negative",
        "positive",
    ]


def test_every_setting_is_listed_with_its_default():
    page = (ROOT / "docs/deployment.md").read_text()
    documented = dict(re.findall(r"^\| `--([\w-]+)` \| ?(\S*) \|", page, re.MULTILINE))
    assert documented == {
        name.replace("_", "-"): str(field.default or "")
        for name, field in Settings.model_fields.items()
    }


def test_links_and_module_paths_exist():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("model_store/*/*/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in headings]
                assert anchor in slugs, (page, path, anchor)
    modules = [path.as_posix() for path in ROOT.glob("[st]*/**/*.py")]
    for name in re.findall(r"`([a-z_/]+\.py)`", (ROOT / "docs/architecture.md").read_text()):
        assert any(module.endswith(f"/{name}") for module in modules), name
