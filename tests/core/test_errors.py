import pickle
import pkgutil
from importlib import import_module

import pytest

import connectonion
from connectonion import (
    ApprovalPendingError,
    ConnectError,
    ConnectOnionError,
    TurnError,
    TurnTimeoutError,
    UsageError,
    connect,
)
from support.relays import free_port


def test_every_exception_class_has_the_one_root():
    names = [each.name for each in pkgutil.walk_packages(connectonion.__path__, "connectonion.")]
    classes = {
        value
        for name in names
        if not name.endswith("__main__")
        for value in vars(import_module(name)).values()
        if isinstance(value, type) and issubclass(value, BaseException) and value.__module__.startswith("connectonion")
    }
    assert len(classes) > 10
    assert [each for each in classes if not issubclass(each, ConnectOnionError)] == []


@pytest.mark.parametrize(
    ("ours", "builtin"),
    [
        (ConnectError, ConnectionError),
        (TurnError, ConnectionError),
        (TurnTimeoutError, TimeoutError),
        (UsageError, ValueError),
    ],
)
def test_an_error_is_still_caught_as_the_builtin_and_crosses_processes(ours, builtin):
    copy = pickle.loads(pickle.dumps(ours("why")))
    assert isinstance(copy, builtin)
    assert str(copy) == "why"


def test_an_error_keeps_its_details_across_processes():
    event = {"tool": "deploy", "arguments": {"target": "a"}}
    for error in (ApprovalPendingError(event), TurnError("why", "LIMIT"), ConnectError("why", "CLOSED")):
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


def test_a_refused_connection_has_a_code(box):
    stranger = connectonion.address.generate()
    with pytest.raises(ConnectError) as refused:
        box.connect(keys=stranger).input("hi")
    with pytest.raises(ConnectError) as wrong:
        connect(stranger["address"], url=box.url).input("hi")
    with pytest.raises(ConnectError) as down:
        connect(box.address, url=f"ws://127.0.0.1:{free_port()}").input("hi")
    assert [caught.value.code for caught in (refused, wrong, down)] == ["NOT_TRUSTED", "WRONG_HOST", None]
