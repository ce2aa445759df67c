"""Builds the top-level parser from the subcommand modules."""

from steadyrl.cli import inspection, tools, training
from steadyrl.cli.parser import Parser


def build_parser() -> Parser:
    parser = Parser(
        prog="steadyrl",
        description="Fast A2C that does not collapse and needs no tuning.",
        epilog="Start with: steadyrl train CartPole-v1",
    )
    for module in (training, inspection, tools):
        module.register_commands(parser)
    return parser
