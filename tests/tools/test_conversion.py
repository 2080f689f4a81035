"""An owner's typed tools: what they are given, what their schemas say, and what their results become."""

import collections
import dataclasses
import enum
import inspect
import ipaddress
import json
import sqlite3
import subprocess
import sys
import uuid
from collections.abc import Callable, Iterable
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal, TypedDict

import jsonschema
import pytest
from pydantic import BaseModel, Field, model_validator

from connectonion import Agent
from connectonion.client.call import new_request
from connectonion.core.errors import UserError
from connectonion.tools.conversion import TypedParameter
from connectonion.tools.results import render
from connectonion.tools.tool import PlainParameter


class Level(enum.Enum):
    LOW = "low"
    HIGH = "high"


class Code(enum.IntEnum):
    OK = 0


class User(BaseModel):
    full_name: str = Field(alias="fullName")
    born: date
    level: Level = Level.LOW

    @model_validator(mode="before")
    @classmethod
    def unchanged(cls, data):
        return data


class Tree(BaseModel):
    children: list["Tree"] = []


@dataclasses.dataclass
class Span:
    start: date
    days: int = 1


class Movie(TypedDict):
    title: str


NO_DEFAULT = object()
ADA = {"fullName": "Ada", "born": "1815-12-10"}


def tool_taking(annotation, default=NO_DEFAULT):
    def take(value):
        return value

    take.__annotations__ = {"value": annotation}
    take.__defaults__ = None if default is NO_DEFAULT else (default,)
    return Agent("test", tools=[take]).tools["take"]


@pytest.mark.parametrize(
    ("annotation", "sent", "given"),
    [
        (Level, "high", Level.HIGH),
        ("Level | None", "low", Level.LOW),
        (Code, 0, Code.OK),
        (Literal[Level.LOW, "any"], "low", Level.LOW),
        (list[Level], ["low"], [Level.LOW]),
        (dict[date, Level], {"2024-02-29": "low"}, {date(2024, 2, 29): Level.LOW}),
        (User, ADA, User(**ADA)),
        (list[User], [ADA], [User(**ADA)]),
        (Tree, {"children": [{}]}, Tree(children=[Tree()])),
        (Span, {"start": "2024-01-02"}, Span(date(2024, 1, 2))),
        (datetime, "2024-01-02 03:04:05", datetime(2024, 1, 2, 3, 4, 5)),
        (timedelta, "1:30:00", timedelta(minutes=90)),
        (Path, "a/b", Path("a/b")),
        (Decimal, "19.90", Decimal("19.90")),
        (Decimal, 0.1, Decimal("0.1")),
        (uuid.UUID, str(uuid.UUID(int=1)), uuid.UUID(int=1)),
        (tuple[int, str], [1, "a"], (1, "a")),
        (set[int], [1], {1}),
        # These arrive as they were sent.
        (float, 2, 2),
        (dict[str, list[float]], {"a": [1, 2.5]}, {"a": [1, 2.5]}),
        (Iterable[str], ["a"], ["a"]),
        (int, 10**30, 10**30),
        (str, "caf\udce9", "caf\udce9"),
        (str | None, "caf\udce9", "caf\udce9"),
        (Movie, {"title": "Up"}, {"title": "Up"}),
        (list[Movie], [{"title": "Up"}], [{"title": "Up"}]),
        (sqlite3.Connection, "anything", "anything"),
        (Callable[[], int], 1, 1),
        ("OnlyForTypeCheckers", [1], [1]),
        ("a path, in words", "x", "x"),
    ],
)
def test_an_argument_arrives_as_its_annotation_says(annotation, sent, given):
    tool = tool_taking(annotation)
    assert repr(tool.bind({"value": sent})()) == repr(given)
    jsonschema.validate({"value": sent}, tool.parameters)


@pytest.mark.parametrize(
    ("annotation", "sent", "words"),
    [
        (Level, "HIGH", "must be 'low' or 'high', not 'HIGH'"),
        (Literal["only"], "other", "must be 'only'"),
        (bool, "no", "must be boolean"),
        (list[bool], [0], "0: Input should be a valid boolean"),
        (date, "2023-02-29", "valid date"),
        (User, {"fullName": "Ada"}, "born: Field required"),
        (Span, {"start": "2024-01-02", "dyas": 3}, "dyas"),
        (Annotated[int, Field(gt=0)], 0, "greater than 0"),
        (str, None, "must be string"),
    ],
)
def test_another_value_is_refused_with_its_place(annotation, sent, words):
    with pytest.raises(UserError, match=words):
        tool_taking(annotation).bind({"value": sent})


@pytest.mark.parametrize(
    "value",
    [
        Level.HIGH,
        User(**ADA),
        Span(date(2024, 1, 2)),
        Decimal("1.10"),
        Path("a"),
        timedelta(hours=-1),
        datetime(2024, 1, 2, 3),
    ],
)
def test_a_callers_own_value_arrives_as_it_was(value):
    sent = json.loads(json.dumps(new_request("take", {"value": [value]}, None).args))
    assert tool_taking(list[type(value)]).bind(sent)() == [value]


def test_defaults():
    bounded = tool_taking(int, Field(5, le=10, description="How many."))
    assert bounded.bind({})() == 5
    assert bounded.parameters["properties"]["value"] == {
        "type": "integer",
        "default": 5,
        "maximum": 10,
        "description": "How many.",
    }
    with pytest.raises(UserError, match="less than or equal to 10"):
        bounded.bind({"value": 11})
    assert tool_taking(list[str], Field(default_factory=list)).bind({})() == []
    assert tool_taking(str, Field(description="Needed.")).parameters["required"] == ["value"]
    assert tool_taking(Level, Level.LOW).bind({})() is Level.LOW
    assert tool_taking(date, None).bind({"value": None})() is None
    assert "hunter2" not in json.dumps(tool_taking(dict, {"password": "hunter2"}).listing())
    json.dumps(tool_taking(float, float("inf")).listing(), allow_nan=False)


def test_a_schema_lists_the_choices_in_place():
    assert tool_taking(Level).parameters["properties"]["value"]["enum"] == ["low", "high"]
    assert "$ref" not in json.dumps(tool_taking(list[User]).parameters)
    assert tool_taking(Decimal).with_text({"value": 19.9}, {"value": "19.90"}) == {"value": "19.90"}
    assert tool_taking(Code).with_text({"value": 0}, {"value": "0"}) == {"value": 0}


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (Level.HIGH, '"high"'),
        ({Level.LOW: [Code.OK], date(2024, 1, 2): (1.0, None)}, '{"low": [0], "2024-01-02": [1.0, null]}'),
        ({1: "é", None: True, (1, 2): {3}}, '{"1": "é", "null": true, "[1, 2]": [3]}'),
        ([float("nan"), float("-inf")], "[null, null]"),
        (User(**ADA), '{"full_name": "Ada", "born": "1815-12-10", "level": "low"}'),
        (Span(date(2024, 1, 2)), '{"start": "2024-01-02", "days": 1}'),
        ([datetime(2024, 1, 2, 3, 4), timedelta(hours=1)], '["2024-01-02T03:04:00", "PT1H"]'),
        ([Decimal("1.10"), Path("a"), Fraction(1, 3), ipaddress.ip_address("::1")], '["1.10", "a", "1/3", "::1"]'),
        (
            [range(2), {"a": 1}.keys(), collections.deque([1]), b"hi", iter([Level.LOW])],
            '[[0, 1], ["a"], [1], "hi", ["low"]]',
        ),
    ],
)
def test_a_result_is_valid_json(value, text):
    assert render(value).decode() == text


@pytest.mark.parametrize(
    ("value", "name"), [(object(), "object"), ({"a": [len]}, "builtin_function"), ([b"\xff"], "bytes")]
)
def test_a_result_with_no_json_form_names_its_type(value, name):
    with pytest.raises(UserError, match=f"The tool ran.*{name}"):
        render(value)


def test_a_host_with_no_tools_of_its_own_does_not_import_pydantic(start_host):
    host = start_host(env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert host.connect().call("list_files").ok and host.co("tools", host.address).returncode == 0
    assert "connectonion.tools.tool" in host.log and "pydantic" not in host.log


def test_a_tool_with_plain_parameters_and_results_does_not_import_pydantic():
    script = """
import sys
from connectonion import Agent, host
from connectonion.tools.results import render

def rows(page: int, scale: float = 1, name: str | None = None) -> dict:
    return {"page": page, "rows": [scale, name]}

print(render(Agent("box", tools=[rows]).tools["rows"].bind({"page": 2})()).decode())
print([name for name in sys.modules if name.startswith("pydantic")])
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == ['{"page": 2, "rows": [1, null]}', "[]"]


@pytest.mark.parametrize("annotation", [bool, int, float, str, int | str, float | None, bool | float | None], ids=str)
def test_a_plain_parameter_is_checked_just_as_pydantic_would(annotation):
    def converted(parameter, value):
        try:
            return repr(parameter.convert(value))
        except ValueError:
            return "refused"

    declared = inspect.Parameter("it", inspect.Parameter.KEYWORD_ONLY, annotation=annotation)
    plain, typed = PlainParameter(declared), TypedParameter(declared, render)
    assert (plain.schema, plain.required) == (typed.schema, typed.required)
    for value in (True, 0, 2, 2.0, 2.5, "2", "true", "", None, [2], {}):
        assert converted(plain, value) == converted(typed, value), value
