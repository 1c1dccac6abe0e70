"""The command line. A command imports torch only once it runs, so that --help is quick."""

import sys


def main(arguments: list[str] | None = None) -> None:
    """Runs a command and exits."""
    try:
        from autodeploy.cli.app import run  # here, since Ctrl-C can come during the import too

        run(arguments)
    except KeyboardInterrupt:
        sys.exit(130)
