"""Describes the public surface in plain values. The release wrote surface.json with it."""

import argparse
import inspect
import json
import urllib.request
from dataclasses import asdict
from importlib import import_module

from prometheus_client.parser import text_string_to_metric_families

import dynamo_mm
from dynamo_mm.cli.main import COMMANDS


def commands():
    """By command and flag or positional argument, how many values it takes."""
    found = {}
    for command in COMMANDS:
        parser = argparse.ArgumentParser()
        import_module(f"dynamo_mm.cli.{command}").add_arguments(parser)
        for action in parser._actions:
            for name in action.option_strings or [action.metavar]:
                found[f"{command} {name}"] = 1 if action.nargs is None else action.nargs
    return found


def python_names():
    """By class or member, its parameters as they would be written."""
    found = {}
    for name in dynamo_mm.__all__:
        public = getattr(dynamo_mm, name)
        members = {f"{name}.{key}": getattr(public, key) for key in dir(public) if key[0] != "_"}
        members |= {f"{name}.{key}": None for key in getattr(public, "__dataclass_fields__", ())}
        for path, member in {name: public.__init__, **members}.items():
            if inspect.isfunction(member):
                found[path] = _parameters(member)
            elif not inspect.isroutine(member) or path == name:
                found[path] = {}
    return found


def metrics(url):
    """By name, the type and the labels. A request must have been answered."""
    with urllib.request.urlopen(f"{url}/metrics", timeout=60) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {
        family.name: [family.type, *sorted({key for s in family.samples for key in s.labels})]
        for family in families
        if not family.name.endswith("_created")
    }


def routes(url):
    with urllib.request.urlopen(f"{url}/openapi.json", timeout=60) as response:
        paths = json.load(response)["paths"]
    return sorted(f"{method.upper()} {path}" for path in paths for method in paths[path])


def settings(config):
    """A config's values by their dotted names, as JSON has them."""

    def flatten(prefix, value):
        if not (isinstance(value, dict) and value):
            return {prefix: value}
        return {k: v for key in value for k, v in flatten(f"{prefix}.{key}", value[key]).items()}

    return json.loads(json.dumps(flatten("", asdict(config))))


def _parameters(function):
    described = {}
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        where = place if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.name.lower()
        default = "required" if each.default is each.empty else repr(each.default)
        if each.name != "self":
            described[each.name] = f"{where}, {default}"
    return described
