"""The public surface of whichever fedpriv is importable, as plain data."""

import dataclasses
import importlib
import inspect

import typer
from pydantic import BaseModel

from fedpriv.cli.main import build
from fedpriv.config import Config, preset_names

PACKAGES = ("fedpriv", "fedpriv.strategies", "fedpriv.clients")


def parameters(function):
    """Name, kind and default of each parameter, in order. A required one has no default."""
    return [
        {"name": p.name, "kind": p.kind.name}
        | ({} if p.default is p.empty else {"default": repr(p.default)})
        for p in inspect.signature(function).parameters.values()
    ]


def _class(cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("fedpriv")]
    members = {name for base in own for name in vars(base)}
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    public = sorted(name for name in {*members, *fields} if not name.startswith("_"))
    methods = [name for name in public if inspect.isfunction(getattr(cls, name, None))]
    # Users build strategies and mods. Results are handed to them.
    if not fields and not issubclass(cls, Exception) and not getattr(cls, "_is_protocol", False):
        methods += [name for name in ("__init__", "__call__") if name in members]
    return {
        "bases": sorted(b.__name__ for b in cls.__mro__ if not b.__name__.startswith("_")),
        "members": public,
        "methods": {name: parameters(getattr(cls, name)) for name in methods},
    }


def python_names():
    found = {}
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            value = getattr(package, name)
            entry = _class(value) if inspect.isclass(value) else {"call": parameters(value)}
            found[f"{package.__name__}.{name}"] = entry
    return found


def commands(command=None, path="fedpriv"):
    command = command or typer.main.get_command(build())
    if hasattr(command, "commands"):
        nested = (commands(sub, f"{path} {name}") for name, sub in command.commands.items())
        return {name: entry for group in nested for name, entry in group.items()}

    def facts(p):
        default = None if p.default is None else str(p.default)
        return {"required": p.required, "default": default, "multiple": p.multiple, "n": p.nargs}

    options = [p for p in command.params if p.param_type_name == "option"]
    return {
        path: {
            "arguments": [facts(p) for p in command.params if p not in options],
            "options": {
                flag: facts(p) | {"switch": p.is_flag}
                for p in options
                for flag in (*p.opts, *p.secondary_opts)
            },
        }
    }


def config_keys(table=None, prefix=""):
    """Every dotted key with its default."""
    found = {}
    for name, value in Config() if table is None else table:
        nested = isinstance(value, BaseModel)
        found |= config_keys(value, f"{name}.") if nested else {prefix + name: value}
    return found


def surface():
    return {
        "python": python_names(),
        "commands": commands(),
        "config": config_keys(),
        "presets": preset_names(),
    }
