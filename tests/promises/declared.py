"""The surface that can be read off the code, one fact a line, so that any addition is only more lines."""

import argparse
import dataclasses
import inspect
from importlib import import_module
from typing import get_args

from connectonion.browser import protocol
from connectonion.browser_grammar import verbs
from connectonion.browser_grammar.parser import SYNONYMS
from connectonion.cli.commands.on import on_parser
from connectonion.cli.main import parser_of
from connectonion.config import parse
from connectonion.config.settings import SHIPPED_ROLES, Limits, Role, Settings, TrustLevel
from connectonion.core import errors
from connectonion.core.about import ADMIN_VERBS, VERBS
from connectonion.core.calls import RESERVED_ROLES
from connectonion.core.result import ExecResult, exit_status
from connectonion.protocol import files, frames, handshake, relay
from connectonion.protocol.relay import CONN_ID, PACKETS, Packet

MODULES = ("", ".address", ".useful_plugins", ".useful_tools.browser_tools")
PROTOCOLS = ("__enter__", "__exit__", "__aenter__", "__aexit__")


def facts():
    for module in (import_module(f"connectonion{name}") for name in MODULES):
        for name in module.__all__:
            yield from of_object(f"python {module.__name__}.{name}", getattr(module, name))
    for verb in VERBS:
        yield from of_parser(parser_of(verb))
    yield from of_parser(on_parser())
    yield from (f"command co --on runs {verb}" for verb in ADMIN_VERBS)
    yield from _browser()
    yield from _codes()
    yield from _settings()


def of_object(label, value):
    yield label
    if inspect.isfunction(value):
        yield from _signature(label, value)
    elif inspect.isclass(value):
        yield from (f"{label} is a {base.__name__}" for base in value.__mro__[1:] if issubclass(base, Exception))
        ours = [base for base in value.__mro__ if base.__module__.startswith("connectonion")]
        for name in {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}:
            if name in PROTOCOLS:
                yield f"{label}.{name}"
            elif not name.startswith("_"):
                yield from of_object(f"{label}.{name}", getattr(value, name, None))
        if value.__name__ in ("Agent", "BrowserAutomation", "ExecResult", "Response"):  # what users construct
            yield from _signature(label, value)


def _signature(label, function):
    """Annotations are left out: each Python prints them in its own way."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    required = []
    for place, each in enumerate(parameters):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{label} takes {'*' if each.kind is each.VAR_POSITIONAL else '**'}"
            continue
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{label} argument {place}: {each.name}"
        if each.kind is not each.POSITIONAL_ONLY:
            yield f"{label} keyword {each.name}"
        if each.default is each.empty:
            required.append(each.name)
        else:
            yield f"{label} default {each.name}={each.default!r}"
    yield f"{label} {'async, ' * inspect.iscoroutinefunction(function)}needs ({', '.join(required)})"


def of_parser(parser):
    label = f"command {parser.prog}"
    shown = [action for action in parser._actions if action.help != argparse.SUPPRESS]
    positionals = [action for action in shown if not action.option_strings]
    needed = sum(action.nargs in (None, "+") for action in positionals)
    yield f"{label} needs {needed} word(s) and {[a.option_strings for a in shown if a.option_strings and a.required]}"
    for action in shown:
        if isinstance(action, argparse._SubParsersAction):
            for child in action.choices.values():
                yield from of_parser(child)
            continue
        for name in action.option_strings or [f"word {positionals.index(action)}"]:
            yield f"{label} {name}" + " VALUE" * bool(action.option_strings and action.nargs != 0)
            yield from (f"{label} {name} accepts {choice}" for choice in action.choices or ())
            if action.default and action.default != argparse.SUPPRESS:
                yield f"{label} {name} defaults to {action.default}"


def _browser():
    for name, verb in verbs.VERBS.items():
        yield f"browser {name} needs ({', '.join(verb.required)})" + ", locked" * verb.locked
        yield from (f"browser {name} argument {place}: {word}" for place, word in enumerate(verb.positional))
        yield from (f"browser {name} --{word}" + " VALUE" * (word not in verb.flags) for word in verb.parameters)
    yield from (f"browser {alias} means {name}" for alias, name in verbs.ALIASES.items())
    yield from (f"browser --{synonym} means --{name}" for synonym, name in SYNONYMS.items())


def _codes():
    yield from (f"exit {name} {code}" for name, code in vars(errors).items() if type(code) is int)
    yield from (f"exit {name} {getattr(protocol, name)}" for name in ("NO_TAB", "BUSY", "NO_MODEL"))
    for kind in errors.ERROR_KINDS:
        yield f"error_kind {kind} exits {exit_status(ExecResult(status='error', error_kind=kind))}"
    yield from (f"error code {code} is {kind}" for code, kind in errors.CODES.items())
    yield from (f"extension {name}" for name in (*handshake.EXTENSIONS, PACKETS, CONN_ID))
    for name in ("STDIN", "STDOUT", "STDERR", "IMAGE", "NOTE"):
        yield f"bytes of chunk {name}: {frames.encode(frames.Data(getattr(frames, name), 'id', b'data')).hex()}"
    yield f"bytes of a bundle: {frames.bundle([b'one', b'two']).hex()}"
    for name in ("OPEN", "TEXT", "BINARY", "CREDIT", "CLOSE"):
        yield f"bytes of packet {name}: {Packet(getattr(relay, name), 7, b'body').encode().hex()}"
    for name, is_folder in (("FILE", False), ("FOLDER", True)):
        yield f"bytes of record {name}: {files.FileEntry('name', is_folder, 0o755, 1_500_000_000).record().hex()}"
    data, digest = files.content_records([b"data"])
    for name, record in {"TOTAL": files.total_record(7), "DATA": data, "DIGEST": digest, "END": files.END}.items():
        yield f"bytes of record {name}: {record.hex()}"


def _settings():
    yield from (f"role {name} is shipped" for name in SHIPPED_ROLES)
    yield from (f"role {name} is reserved" for name in RESERVED_ROLES)
    yield from (f"host.yaml {key}" for key in parse._READERS)
    yield from (f"host.yaml roles.NAME.{field.name}" for field in dataclasses.fields(Role))
    yield from (f"host.yaml {key} is accepted" for key in parse._IGNORED)
    yield from (f"host.yaml trust accepts {level}" for level in get_args(TrustLevel))
    limits = dataclasses.asdict(Limits()) | {"sandbox_memory_bytes": "half of the memory"}
    yield from (f"host.yaml limits.{key} defaults to {value}" for key, value in limits.items())
    for key in ("port", "trust", "allow_unsealed", "defaults", "sandbox"):
        yield f"host.yaml {key} defaults to {getattr(Settings(), key)}"
