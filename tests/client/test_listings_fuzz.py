"""Lists of jobs and tools from a host, with one value changed at random."""

import json
import os
import random

import pytest

from connectonion import ExecResult, UserError, address, connect
from connectonion.cli.commands import job
from connectonion.cli.main import main
from connectonion.client.call import CallHandle

pytestmark = pytest.mark.fuzz
SCALE = int(os.environ.get("FUZZ_SCALE", 1))
JUNK = [None, True, -1, 1e308, "", "x", "\x1b[2J", "\ud800", [], [[]], [1], {}, {"a": 1}]


def damaged(rng, value):
    if not value or not isinstance(value, dict | list) or rng.random() < 0.15:
        return rng.choice(JUNK)
    if isinstance(value, list):
        return [damaged(rng, value[0]), *value[1:]]
    key = rng.choice(list(value))
    rest = {name: inner for name, inner in value.items() if name != key}
    return rest if rng.random() < 0.2 else rest | {key: damaged(rng, value[key])}


@pytest.mark.parametrize("reader", ["co job list", "co tools", "jobs()"])
def test_a_damaged_listing_is_refused_or_shown_as_plain_text(reader, start_host, monkeypatch, capsys):
    host, rng, outcomes = start_host(), random.Random(1), set()
    assert host.call("true", options=["--job", "a"]).returncode == 0
    words = ["tools"] if reader == "co tools" else ["job", "list"]
    whole = json.loads(host.co(*words, "--json", host.address).out)
    monkeypatch.setattr(CallHandle, "__init__", lambda *_: None)  # from here on, each answer is made below
    for _ in range(150 * SCALE):
        answer = ExecResult(stdout=json.dumps(damaged(rng, whole)).encode())
        monkeypatch.setattr(CallHandle, "wait", lambda _, answer=answer: answer)
        monkeypatch.setattr(job, "events_of", lambda calls, _, answer=answer: [(call, answer) for call in calls])
        try:
            if reader == "jobs()":
                connect(host.address, keys=address.from_seed(bytes(32)), url=host.url).jobs()
            else:
                main([*words, "--url", host.url, host.address])
            outcomes.add("shown")
        except UserError:
            outcomes.add("refused")
        except Exception as error:
            error.add_note(answer.text[:500])
            raise
        assert "\x1b" not in "".join(capsys.readouterr())
    assert outcomes == {"shown", "refused"}
