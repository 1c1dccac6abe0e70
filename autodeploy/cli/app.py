"""The table of commands. To add one, write a function whose first parameter is a Target, and list it here."""

import errno
import io
import sys
from typing import Annotated

import typer

from autodeploy import __version__
from autodeploy.cli import bench, check, config, encode, explain, generate, plan, schema, serve
from autodeploy.cli import eval as evaluate
from autodeploy.cli.options import Command, with_settings
from autodeploy.cli.terminal import say
from autodeploy.errors import AutoDeployError

_EPILOG = "vLLM's and TensorRT-LLM's flags work too, such as --max-model-len, and so do dotted keys."
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)

COMMANDS = (
    generate.generate,
    encode.encode,
    serve.serve,
    config.config,
    plan.plan,
    check.check,
    explain.explain,
    evaluate.eval,
    bench.bench,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"autodeploy {__version__}")
        raise typer.Exit


def _own_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def run(arguments: list[str] | None) -> None:
    app = typer.Typer(
        help="Deploy a Hugging Face model id.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # rich's help cuts long flags short
        context_settings={
            "help_option_names": ["-h", "--help"],
            "max_content_width": 120,
            "token_normalize_func": lambda flag: flag.replace("_", "-"),
        },
    )
    for command in COMMANDS:
        app.command(cls=Command, epilog=_EPILOG)(with_settings(command))
    app.command()(schema.schema)
    app.callback()(_own_options)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model writes any character, whatever the locale. By the line, so that a failed write shows in the command.
        sys.stdout.reconfigure(encoding="utf-8", line_buffering=True)
    try:
        app(arguments, prog_name="autodeploy")
    except AutoDeployError as error:
        say(f"error: {error}")
        sys.exit(2)
    except OSError as error:
        say(f"error: {error}." + " Free some space, or write elsewhere." * (error.errno in _NO_ROOM))
        try:
            sys.stdout.flush()
        except OSError:
            sys.stdout = None  # or Python would try again as it exits
        sys.exit(2)
