import pytest

from audit.sample_calls import ALICE
from connectonion.config.parse import parse_settings
from connectonion.core.calls import Call
from connectonion.shell.parse import parse
from connectonion.shell.spell import spell_line

CALLS = [
    ("bash", {"command": "psql postgres://app:hunter2@db/app"}, {"command": "psql postgres://***@db/app"}),
    ("bash", {"command": "app --token hunter2 && ls"}, {"command": "app --token *** && ls"}),
    ("write", {"path": "a.txt", "content": "hunter2\n"}, {"path": "a.txt", "content": "[8 characters]"}),
    ("fill", {"target": "#pw", "text": "my hunter2"}, {"target": "#pw", "text": "[10 characters]"}),
    ("login", {"user": "me", "db": {"password": "hunter2"}}, {"user": "me", "db": {"password": "***"}}),
    (
        "bash",
        {"command": """co browser fill "#pw" 'my hunter2' 2>&1 | cat && ls $HOME/*.py"""},
        {"command": "co browser fill '#pw' '[10 characters]' 2>&1 | cat && ls ${HOME}/*.py"},
    ),
]


@pytest.mark.parametrize(("tool", "args", "logged"), CALLS)
def test_no_record_of_a_call_holds_its_secret(log, log_path, rows, tool, args, logged):
    call, said = Call(tool, args, ALICE), args.get("command", tool)
    log.decision(call, allowed=True, entry=f"Bash({said})")
    log.decision(call, allowed=False, reason=f"`{said}` matches no entry. Add it with: co allow 'Bash({said})'")
    log.attempt("approval_requested", ALICE, tool=tool, args=args)
    assert "hunter2" not in log_path.read_text()
    allowed, blocked, request = rows("--events")
    assert allowed["args"] == blocked["args"] == request["args"]["args"] == logged
    assert allowed["masked"]

    log.settings = parse_settings(b"audit: {whole_arguments: true}", "host.yaml")
    log.decision(call, allowed=True)
    assert (rows()[-1]["args"], rows()[-1]["masked"]) == (args, False)


@pytest.mark.parametrize(
    "command",
    [
        "TOKEN=reboot; $TOKEN",
        "co browser fill '#a' $(reboot)",
        'co browser fill "#a" "$HOME"',
        "echo co browser fill a b",
    ],
)
def test_a_line_that_could_hide_a_command_is_kept_as_it_was_typed(log, rows, command):
    log.decision(Call("bash", {"command": command}, ALICE), allowed=True)
    assert (rows()[0]["args"], rows()[0]["masked"]) == ({"command": command}, False)


@pytest.mark.parametrize(
    "line", ["TZ=UTC date; a |& b || c &>/dev/null", """cat <"$HOME"/a"b c"*.txt "$A"x $'\\n' >&2 </dev/null # note"""]
)
def test_a_line_that_is_spelt_anew_means_the_same(line):
    assert parse(spell_line(parse(line))) == parse(line)
