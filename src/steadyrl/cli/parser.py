"""An argument parser whose flags and help are generated from the settings classes."""

import argparse
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn

from steadyrl.console import encode_json
from steadyrl.errors import SettingsError, format_suggestion
from steadyrl.settings import A2C, ALGORITHMS, RunSettings
from steadyrl.settings.schema import (
    SettingGroup,
    Settings,
    SettingSpec,
    convert,
    suggest_setting,
    to_flag,
)

_METAVARS = {
    int: "N",
    float: "X",
    str: "TEXT",
    tuple: "N,N",
    dict: "NAME=VALUE,...",
    list: "NAME",
}
# The classes that declare a setting, by algorithm name. The key is "" for `RunSettings`.
_SettingClasses = dict[str, type[Settings]]


class Parser(argparse.ArgumentParser):
    """Omits absent flags from its result, so that they do not override presets or config files."""

    def __init__(self, **options: Any) -> None:
        self.flags: list[str] = []  # set first, since the base constructor adds --help
        self.commands: Any = None
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

    def add_argument(self, *names: str, group: Any = None, **options: Any) -> argparse.Action:
        """Add an argument, to `group` if given, and record its flags for "Did you mean" hints."""
        container: Any = super() if group is None else group
        action: argparse.Action = container.add_argument(*names, **options)
        self.flags += action.option_strings
        return action

    def error(self, message: str) -> NoReturn:
        if match := re.search(r"invalid choice: '([^']*)'", message):
            hint = format_suggestion(match[1], self.commands.choices)
            message = f"Unknown command {match[1]!r}. {hint}"
        else:
            message = message.rstrip(".") + "."
        raise SettingsError(f"{message} See `{self.prog} --help`.")

    def add_command(self, name: str, function: Callable[..., int | None], **options: Any) -> Parser:
        """Add a subcommand. `function` takes the flags as keywords; its docstring is the help."""
        self.commands = self.commands or self.add_subparsers(metavar="COMMAND", required=True)
        summary = (function.__doc__ or "").split("\n")[0]
        parser: Parser = self.commands.add_parser(
            name, help=summary, description=function.__doc__, **options
        )
        parser.set_defaults(command=function)
        return parser

    def parse(self, argv: Sequence[str] | None) -> dict[str, Any]:
        """Return the subcommand's function, under "command", and its keyword arguments."""
        arguments = _normalize_arguments(sys.argv[1:] if argv is None else argv) or ["--help"]
        namespace, unknown = self.parse_known_args(arguments)
        if unknown and arguments[0] not in self.commands.choices:
            raise SettingsError(f"{arguments[0]!r} precedes the command. Put the command first.")
        if unknown:
            command, argument = self.commands.choices[arguments[0]], unknown[0].partition("=")[0]
            hint = suggest_setting(argument, command.flags) if argument[0] == "-" else ""
            raise SettingsError(f"{command.prog} does not accept {argument!r}. {hint}".strip())
        return vars(namespace)

    def add_json_flag(self) -> None:
        self.add_argument(
            "--json", dest="as_json", action="store_true", help="print the result as one JSON line"
        )

    def add_integer_flag(self, flag: str, help: str, low: int = 1) -> None:
        """Add a flag that accepts the same integer formats as `--steps`, such as `100k`."""
        spec = SettingSpec(help, low=low)
        self.add_argument(
            flag,
            metavar="N",
            help=help,
            action=_ConvertAction,
            const=lambda value: convert(flag, value, int, spec),
        )

    def add_run_settings(self, names: Iterable[str]) -> None:
        """Add flags for the settings `names`, of a run or of A2C, in a single help section."""
        group = self.add_argument_group("run settings")
        for name in names:
            settings_class = RunSettings if name in RunSettings.get_specs() else A2C
            self._add_setting(group, name, {"": settings_class})

    def add_grouped_settings(self, run_setting_names: Iterable[str]) -> None:
        """Add flags for these run settings and all algorithm settings, by `SettingGroup`."""
        settings: dict[str, _SettingClasses] = {
            name: {"": RunSettings} for name in run_setting_names
        }
        for algo, cls in ALGORITHMS.items():
            for name in cls.get_specs():
                settings.setdefault(name, {})[algo] = cls
        # argparse omits empty groups from the help.
        groups = {group: self.add_argument_group(group.value) for group in SettingGroup}
        for name, classes in settings.items():
            spec = next(iter(classes.values())).get_specs()[name]
            self._add_setting(groups[spec.group], name, classes)

    def _add_setting(self, group: Any, name: str, classes: _SettingClasses) -> None:
        cls = next(iter(classes.values()))
        spec, value_type = cls.get_specs()[name], cls.get_type(name)
        options: dict[str, Any] = {"help": _format_setting_help(name, spec, classes)}
        if value_type is bool:
            options["action"] = argparse.BooleanOptionalAction
        else:
            options["metavar"] = "|".join(spec.choices) or _METAVARS[value_type]
            options["action"] = _ACTIONS.get(value_type, "store")
        if value_type is dict:
            options["const"] = partial(cls.convert, name)
            options["metavar"] = "X|NAME=X,..." if spec.default_key else options["metavar"]
        # Each occurrence of a list's flag adds one item.
        flag = to_flag(name.removesuffix("s") if name == "wrappers" else name)
        self.add_argument(flag, group=group, dest=name, **options)


class _ConvertAction(argparse.Action):
    """Stores `const(value)`. Unlike `type=`, it preserves the message of a `SettingsError`."""

    def __call__(self, _: Any, namespace: Any, value: Any, *__: Any) -> None:
        setattr(namespace, self.dest, self.const(value))


class _MergeAction(argparse.Action):
    """Merges the name=value pairs of each occurrence of a flag into one dict."""

    def __call__(self, _: Any, namespace: Any, value: Any, *__: Any) -> None:
        setattr(namespace, self.dest, getattr(namespace, self.dest, {}) | self.const(value))


_ACTIONS: dict[type, Any] = {dict: _MergeAction, list: "append"}


def _normalize_arguments(arguments: Iterable[str]) -> list[str]:
    """Rewrite the spellings that argparse would reject.

    `--num_envs`, as config.toml spells it, becomes `--num-envs`. The values `-inf` and `-info.NAME`
    are joined to their flag by `=`, or argparse would read them as flags.
    """
    normalized: list[str] = []
    for argument in arguments:
        if argument.startswith("--"):
            flag, separator, value = argument.partition("=")
            normalized.append(flag.replace("_", "-") + separator + value)
        elif argument.startswith("-inf") and normalized and re.fullmatch("--[^=]+", normalized[-1]):
            normalized[-1] += f"={argument}"
        else:
            normalized.append(argument)
    return normalized


def _format_setting_help(name: str, spec: SettingSpec, classes: _SettingClasses) -> str:
    """Append the default to `spec.help`, and the algorithms if only some have the setting."""
    notes = []
    if "" not in classes and len(classes) < len(ALGORITHMS):
        notes.append(f"{', '.join(classes)} only")
    defaults = {algo: _format_default(cls, name) for algo, cls in classes.items()}
    if len(set(defaults.values())) > 1:
        notes.append("default: " + ", ".join(f"{algo} {value}" for algo, value in defaults.items()))
    elif default := next(iter(defaults.values())):
        notes.append(f"default: {default}")
    return f"{spec.help} ({'; '.join(notes)})" if notes else spec.help


def _format_default(cls: type[Settings], name: str) -> str:
    value = getattr(cls, name, "")
    if cls.get_specs()[name].auto and not value:
        return "auto"
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value).lower()


def print_json(result: dict[str, Any]) -> None:
    print(encode_json(result))
