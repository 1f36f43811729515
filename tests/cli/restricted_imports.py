"""Run commands as if only some packages were installed. Reads and writes JSON on stdio."""

import json
import sys

from click.testing import CliRunner

request = json.load(sys.stdin)
installed_packages = {"service", *sys.stdlib_module_names, *request["packages"]}
blocked_imports = []


class ImportBlocker:
    @staticmethod
    def find_spec(name, path, target=None):
        if "." not in name and name not in installed_packages and "sysconfigdata" not in name:
            blocked_imports.append(name)
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


def run_command(arguments):
    from service.cli.main import main

    blocked_imports.clear()
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    return {
        "status": result.exit_code,
        "stdout": result.stdout,
        "stderr": result.stderr,
        "blocked_imports": list(blocked_imports),
    }


sys.meta_path.insert(0, ImportBlocker)
results = {name: run_command(arguments) for name, arguments in request["commands"].items()}
json.dump(results, sys.stdout)
