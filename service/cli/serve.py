"""`convserve serve`, with a flag and an environment variable for each setting."""

from typing import Literal, get_args, get_origin

import click

from service.settings import Settings


def _make_option(name: str) -> click.Option:
    field = Settings.model_fields[name]
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    return click.Option(
        [f"--{name.replace('_', '-')}"],
        type=click.Choice(choices) if choices else str,
        metavar=None if choices else "N" if isinstance(field.default, int) else "VALUE",
        default=None if field.default is None else str(field.default),
        envvar=f"CONVSERVE_{name.upper()}",
        help=field.description,
    )


@click.command(params=[_make_option(name) for name in Settings.model_fields])
def serve(**options: str | None) -> None:
    """Serve the models over HTTP.

    Every flag is also an environment variable: --max-batch is CONVSERVE_MAX_BATCH.
    """
    from service.server import master

    master.run_server(Settings.from_environment(**options))
