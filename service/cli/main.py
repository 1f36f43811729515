"""The command group, and the conversion of user errors to one-line messages."""

import io
import os
import sys
from importlib import import_module
from typing import Any

import click
from pydantic import ValidationError

from service.errors import ServiceError, format_validation_error
from service.terminal import escape_control_characters

COMMANDS = {  # with their summaries, so that `--help` imports none of them
    "serve": "Serve the models over HTTP.",
    "train": "Train a model on your data and publish it.",
    "evaluate": "Evaluate a model on labelled data.",
    "predict": "Classify images, sentences or the rows of a table.",
    "models": "List, inspect, pin and import versions.",
}
INSTALL_COMMANDS = {"matplotlib": "`pip install '.[plots]'`"}  # for the packages of extras


class _LazyGroup(click.Group):
    """Imports only the command that runs, so that the server's master process stays small."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        # These are read at import. OpenBLAS and OpenCV start a thread per host core, and
        # torch's idle threads spin so long that training beside a busy server is many times slower.
        os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        os.environ.setdefault("GOMP_SPINCOUNT", "2000")
        return getattr(import_module(f"service.cli.{name}"), name) if name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ValidationError as error:
            raise click.ClickException(format_validation_error(error)) from error
        except BrokenPipeError:  # click exits on it without a message
            raise
        except ModuleNotFoundError as error:
            package = str(error.name).partition(".")[0]
            command = INSTALL_COMMANDS.get(package, "`make install` or `pip install .`")
            message = f"This command requires {package}. In the repository, run {command}."
            raise click.ClickException(message) from error
        except (ServiceError, OSError) as error:
            raise click.ClickException(escape_control_characters(str(error))) from error


@click.group(cls=_LazyGroup, context_settings={"show_default": True, "max_content_width": 100})
@click.version_option(package_name="convserve")
def main() -> None:
    """Serve, train and evaluate convolutional image and text classifiers."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a user's text may contain a lone surrogate
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
