"""Command-line arguments, from a function's signature and docstring."""

import argparse
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import jsonargparse
import yaml

import configs
from datamodules.errors import InputError


class OneLineErrors(jsonargparse.ArgumentParser):
    """Reports a mistake as an `InputError`, without the pages of usage."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(message) from ex


def call(function: Callable[..., Any], command: str, arguments: Sequence[str]) -> None:
    """Call a function as a command. Parameters before `*` are positional, and a boolean one is a switch.

    A function with `**settings` gets every other flag there, with its value read as YAML.
    """
    parser = OneLineErrors(
        prog=f"redoubt {command}", description=inspect.cleandoc(function.__doc__ or "").split("\n\n")[0]
    )
    parser.add_argument(
        "-c", "--config", action="config", help="A YAML file of these options, or the name of a shipped one."
    )
    every = inspect.signature(function).parameters
    parameters = {name: one for name, one in every.items() if one.kind is not one.VAR_KEYWORD}
    listed = [name for name, one in parameters.items() if one.kind is one.VAR_POSITIONAL]
    switches = {name for name, parameter in parameters.items() if parameter.default is False}
    named = {name for name, parameter in parameters.items() if parameter.kind is parameter.KEYWORD_ONLY}
    parser.add_function_arguments(function, as_group=False, as_positional=True, skip={*named, *listed})
    for name in listed:
        parser.add_argument(name, nargs="+", type=parameters[name].annotation)
    parser.add_function_arguments(function, as_group=False, skip=set(parameters.keys() - named))
    # A switch takes no value, so that a positional argument can follow it.
    spelled = [
        f"{word}=true" if word.removeprefix("--") in switches and word.startswith("--") else word
        for word in arguments
    ]
    spelled, settings = _other_flags(spelled, parameters) if every != parameters else (spelled, {})
    try:
        options = parser.instantiate(parser.parse_args(with_shipped_configs(spelled)))
    except ValueError as error:  # from the checks of an option's dataclass
        raise InputError(str(error)) from error
    values = {name: options[name] for name in parameters}
    positional = [value for name in listed for value in values.pop(name)]
    function(*positional, **values, **settings)


def _other_flags(arguments: Sequence[str], known: Iterable[str]) -> tuple[list[str], dict[str, Any]]:
    """The arguments without the flags that are not known, and those flags' values."""
    kept, others, words = [], {}, iter(arguments)
    for word in words:
        name, joined, value = word.removeprefix("--").partition("=")
        if not word.startswith("--") or name in (*known, "help", "print_config"):
            kept.append(word)
        elif not (value := value if joined else next(words, "")):
            raise InputError(f"--{name} needs a value.")
        else:
            try:
                others[name] = yaml.safe_load(value)
            except yaml.YAMLError:
                others[name] = value
    return kept, others


def with_shipped_configs(arguments: Sequence[str]) -> list[str]:
    """The arguments, with each `--config NAME` pointing to its file."""
    words = [
        part
        for word in arguments
        for part in (word.split("=", 1) if word.startswith("--config=") else [word])
    ]
    return [
        str(configs.locate(word)) if before in ("--config", "-c") else word
        for before, word in zip(["", *words], words, strict=False)
    ]


def peek(arguments: Sequence[str], option: str) -> str | None:
    """An option's value, before the real parser exists."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(option, dest="value", nargs="?")
    return parser.parse_known_args(arguments)[0].value  # type: ignore[no-any-return]
