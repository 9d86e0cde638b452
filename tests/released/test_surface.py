"""All that a program may rely on is listed in surface.txt.

A line there may be added, or gain an optional argument or a member. Nothing else about it may ever change.
"""

import ast
import contextlib
import dataclasses
import enum
import importlib
import inspect
from pathlib import Path

import torch

import tierkv.connector
from tests.support.service import serving
from tierkv.cli.main import make_parser
from tierkv.client.store import RemoteStore
from tierkv.paged import PagedCache, PagedWorker, PageGroup
from tierkv.service.gateway.app import Gateway
from tierkv.service.settings import FIELDS, Tenant

LISTED = Path(__file__).with_name("surface.txt")
PACKAGES = ("tierkv", "tierkv.connector.transformers", "tierkv.modules", "tierkv.paged", "tierkv.responses")


def _call(name, function):
    signature = inspect.signature(function)
    parameters = [
        given.replace(annotation=given.empty, default=given.empty if given.default is given.empty else ...)
        for given in signature.parameters.values()
        if given.name != "self" and not given.name.startswith("_")
    ]
    return name + str(inspect.Signature(parameters)).replace("=Ellipsis", "=")


def _members(name, kind):
    ours = {member for base in kind.__mro__ if base.__module__.startswith("tierkv") for member in vars(base)}
    for member in sorted(member for member in ours if not member.startswith("_")):
        if inspect.isfunction(value := getattr(kind, member)):
            yield _call(f"{name}.{member}", value)
        elif isinstance(value, property):
            yield f"{name}.{member}"


def names():
    for package in map(importlib.import_module, PACKAGES):
        for name, value in ((f"{package.__name__}.{n}", getattr(package, n)) for n in package.__all__):
            if not inspect.isclass(value):
                yield _call(name, value)
            elif issubclass(value, BaseException):
                yield f"{name} is {', '.join(base.__name__ for base in value.__bases__)}"
            elif issubclass(value, enum.Enum):
                yield f"{name}: {' '.join(value.__members__)}"
            else:
                yield _call(name, value)
                yield from _members(name, value)
    yield from _members("tierkv.connect()", RemoteStore)


def attributes():
    """Those that only an instance has."""
    cache = PagedCache("m", [PageGroup(4)], [PagedWorker([[torch.zeros(2, 4)]]).shard], host="1MiB")
    with contextlib.closing(cache):
        for name, instance in (("tierkv.paged.PagedCache", cache), ("tierkv.KVStore", cache.store)):
            yield from (f"{name}.{member}" for member in vars(instance) if not member.startswith("_"))


def plugins():
    """Engines load these by name. They are read and not imported, since that needs the engine."""
    for engine in ("sglang", "vllm"):
        folder = Path(tierkv.connector.__file__).with_name(engine)
        (export,) = (n for n in ast.parse((folder / "__init__.py").read_text()).body if isinstance(n, ast.ImportFrom))
        source = ast.parse((folder / f"{export.module.rpartition('.')[2]}.py").read_text())
        (kind,) = (node for node in source.body if getattr(node, "name", None) == export.names[0].name)
        methods = sorted(n.name for n in kind.body if isinstance(n, ast.FunctionDef) and not n.name.startswith("_"))
        yield from (f"tierkv.connector.{engine}.{kind.name}.{method}" for method in methods)


def flags():
    for name, parser in make_parser()._subparsers._group_actions[0].choices.items():
        for action in parser._actions[1:]:
            yield f"tierkv {name} {' '.join(action.option_strings) or action.dest.upper()}"


def settings():
    yield from (f"setting {name}" for name in FIELDS)
    yield from (f"setting tenants.NAME.{field.name}" for field in dataclasses.fields(Tenant))


def routes():
    with serving() as service:
        app = service.server.config.app
        app.include_router(Gateway(None, None, None).router)
        paths = app.openapi()["paths"]
    for path, methods in paths.items():
        for method, operation in methods.items():
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
            fields = [
                *body.get("schema", {}).get("properties", ()),
                *(p["name"] for p in operation.get("parameters", ())),
            ]
            yield " ".join([method.upper(), path, *sorted(fields)])


def surface():
    return sorted([*names(), *attributes(), *plugins(), *flags(), *settings(), *routes()])


def test_the_public_names_flags_settings_and_routes_are_those_listed():
    assert surface() == LISTED.read_text().splitlines()
