"""Describes the command line, settings and connector API of the running interpreter's packages.

Run as a script, it prints the description as JSON. It finds the service through its console entry
point, so it works on any release's module layout.
"""

import inspect
import json
import sys
from importlib.metadata import entry_points

import typer
from pydantic import BaseModel
from pydantic_settings import BaseSettings

import evalr_connector
from evalr_connector import protocol

CONNECTOR_METHODS = ["submit", "flush", "__aenter__", "__aexit__"]
"""The methods of `Connector` that applications and artifactr's `Runner` call."""


def describe_interface():
    """Return the commands, the `EVALR_*` variables and the connector's signatures."""
    entry_point = entry_points(group="console_scripts")["evalr-server"]
    entry_point.load()
    members = vars(sys.modules[entry_point.module]).values()
    [cli] = [member for member in members if isinstance(member, typer.Typer)]
    return {
        "commands": describe_commands(typer.main.get_command(cli), "evalr-server"),
        "settings": list_settings(),
        "connector": describe_connector(),
    }


def describe_commands(command, name):
    """Return the options and positional arguments of `command` and its subcommands, by name."""
    parameters, argument_count = {}, 0
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            argument_count += 1
            spellings = [f"argument {argument_count}"]
        else:
            spellings = [*parameter.opts, *parameter.secondary_opts]
        for spelling in spellings:
            parameters[spelling] = {
                "required": parameter.required,
                "multiple": parameter.multiple,
                "variable": parameter.envvar,
            }
    commands = {name: parameters}
    for subcommand_name, subcommand in getattr(command, "commands", {}).items():
        commands |= describe_commands(subcommand, f"{name} {subcommand_name}")
    return commands


def list_settings():
    """Return the names of the `EVALR_*` variables of every imported settings class."""
    return sorted(
        f"EVALR_{field_name.upper()}"
        for settings_class in BaseSettings.__subclasses__()
        if settings_class.model_config.get("env_prefix") == "EVALR_"
        for field_name in settings_class.model_fields
    )


def describe_connector():
    """Return the parameters of each exported name, documented method and protocol model."""
    callables = {name: getattr(evalr_connector, name) for name in evalr_connector.__all__}
    for name in CONNECTOR_METHODS:
        callables[f"Connector.{name}"] = getattr(evalr_connector.Connector, name)
    for name, member in inspect.getmembers(protocol, inspect.isclass):
        if issubclass(member, BaseModel) and member is not BaseModel:
            callables[f"protocol.{name}"] = member
    return {name: describe_signature(member) for name, member in callables.items()}


def describe_signature(function):
    """Return whether `function` is a coroutine function, and its named parameters."""
    parameters = {}
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        description = parameters[parameter.name] = {}
        if parameter.kind != parameter.KEYWORD_ONLY:
            description["index"] = index
        if parameter.default is not parameter.empty:
            is_scalar = isinstance(parameter.default, str | int | float | None)
            description["default"] = parameter.default if is_scalar else "<object>"
    return {"is_async": inspect.iscoroutinefunction(function), "parameters": parameters}


if __name__ == "__main__":
    print(json.dumps(describe_interface()))
