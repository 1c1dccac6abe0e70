"""The settings as argparse flags, for a script that is written to vLLM's EngineArgs."""

import argparse
from functools import partial

from autodeploy.cli.options import parse_value
from autodeploy.configs.aliases import ALIASES, ALREADY_SO, is_switch
from autodeploy.configs.schema import Config


class EngineArgs:
    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Adds a flag for each setting and alias. Only those that are given appear, so `LLM(**vars(args))` works."""
        group = parser.add_argument_group("Settings", argument_default=argparse.SUPPRESS)
        meanings = {name: field.description for name, field in Config.model_fields.items() if name != "server"}
        for name, alias in ALIASES.items():
            if "." not in name and not alias.setting.startswith("server."):
                meanings[name] = f"Another name for {alias.setting}."
        meanings |= dict.fromkeys(ALREADY_SO, argparse.SUPPRESS)
        for name, meaning in meanings.items():
            flags = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
            field = Config.model_fields.get(name)
            is_boolean = field.annotation is bool if field else is_switch(name)
            if is_boolean:
                group.add_argument(*flags, action=argparse.BooleanOptionalAction, help=meaning)
            else:
                group.add_argument(*flags, type=partial(parse_value, name), help=meaning)
        return parser
