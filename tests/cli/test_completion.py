import os
import pty
import select
import subprocess
from pathlib import Path

import pytest

from connectonion import address
from connectonion.core.about import VERBS
from connectonion.state import remotes
from support.hosts import CO, co, wait_for


@pytest.fixture(autouse=True)
def saved_remotes(private_home):
    for seed, name in enumerate(["box", "builder"]):
        who = address.from_seed(bytes([seed]) * 32)["address"]
        remotes.save(remotes.SavedRemote(name, who, groups=("web",)))


def suggest(line):
    """Ask as argcomplete's script does."""
    answer = Path.home() / "answer"
    asking = {"_ARGCOMPLETE": "1", "_ARGCOMPLETE_STDOUT_FILENAME": str(answer)}
    assert co(env=asking | {"COMP_LINE": line, "COMP_POINT": str(len(line))}).returncode == 0
    return answer.read_text().split()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("co do", ["doctor"]),
        ("co --v", ["--version"]),
        ("co call ", ["box", "builder", "@all", "@web"]),
        ("co call --timeout 5 --url ws://h:1 -i bu", ["builder"]),
        ("co call --timeout ", []),
        ("co call --fo", ["--fold"]),
        ("co call box --f", []),
        ("co call box 'unclosed ", []),
        ("co mcp ", ["box", "builder"]),
        ("co doctor box --j", ["--json"]),
        ("co remote re", ["remove", "relay"]),
        ("co remote remove b", ["box", "builder"]),
        ("co remote add new b", []),
        ("co remote add new 0x12 --group ", ["web"]),
        ("co trust add b", []),
        ("co host --trust ", ["open", "careful", "strict"]),
        ("co completion ", ["bash", "zsh", "fish"]),
        ("co completion --", ["--help"]),
        ("co --on @", ["@all", "@web"]),
        ("co --on box appr", ["approvals", "approve"]),
        ("co nonsense ", []),
    ],
)
def test_suggestions(line, words):
    assert suggest(line) == words


def test_every_verb_is_offered():
    assert suggest("co ") == list(VERBS)


def test_tab_in_a_real_bash(private_home):
    (private_home / "notes.txt").touch()
    (private_home / "rc").write_text(co("completion", "bash").out + "PS1=; HISTFILE=\n")
    environment = {**os.environ, "PATH": f"{Path(CO).parent}:{os.environ['PATH']}", "TERM": "dumb"}
    ours, theirs = pty.openpty()
    terminal = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    command = ["bash", "--noprofile", "--rcfile", "rc", "-i"]
    with subprocess.Popen(command, cwd=private_home, env=environment, start_new_session=True, **terminal) as bash:

        def completed(typed):
            """Ctrl-A goes to the start of the line, to echo it and not run it."""
            answer = private_home / "answer"
            answer.write_text("")
            os.write(ours, f"{typed}\t\x01echo >answer \n".encode())
            wait_for(lambda: (select.select([ours], [], [], 0)[0] and os.read(ours, 4096), answer.read_text())[1])
            return answer.read_text().strip()

        try:
            assert completed("co doc") == "co doctor"
            assert completed("co call --par") == "co call --parallel"
            assert completed("co call --url ws://h:1 bo") == "co call --url ws://h:1 box"
            assert completed("co call @w") == "co call @web"
            assert completed("co call --out no") == "co call --out notes.txt"
            assert completed("co call box no") == "co call box no"
            assert completed("shopt -u hostcomplete\nco call @w") == "co call @web"
        finally:
            bash.kill()
            os.close(ours)
            os.close(theirs)
