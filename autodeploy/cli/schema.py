"""autodeploy schema"""

from typing import Annotated

from typer import Option

from autodeploy.cli.terminal import print_json
from autodeploy.configs.json_schema import registry_schema, settings_schema


def schema(registry: Annotated[bool, Option("--registry", help="That of a registry file.")] = False) -> None:
    """Print the JSON Schema of a settings file, for editors."""
    print_json(registry_schema() if registry else settings_schema())
