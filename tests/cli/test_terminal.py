"""`co call -t` and `co shell`, driven through a real pseudo-terminal."""

import os
import select
import signal
import subprocess
import termios
import time

import pytest

from connectonion import address
from support.hosts import CO, Host, is_alive, wait_for
from support.proxy import Proxy
from support.relays import RelayProcess

pytestmark = pytest.mark.xdist_group("terminal")
YAML = """
permissions:
  "Bash(top)": {allowed: true, tty: true}
  "Bash(less *)": {allowed: true, tty: true}
  "Bash(sh *)": {allowed: true, tty: true}
  "Bash(tty)": true
  bash: {allowed: true, callers: [root]}
"""


class Screen:
    """`co ARGS` as the session leader of a new terminal, on which a test types."""

    def __init__(self, host, *args, home=None):
        self.master, self.slave = os.openpty()
        termios.tcsetwinsize(self.slave, (30, 100))
        self.settings, self.shown = termios.tcgetattr(self.slave), b""
        env = {**host.env, "TERM": "xterm", **({"HOME": str(home)} if home else {})}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.slave)
        self.process = subprocess.Popen(["setsid", "--ctty", CO, *args], env=env, **streams)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.master)
        os.close(self.slave)

    def read(self, seconds=0.02):
        while select.select([self.master], [], [], seconds)[0]:
            self.shown += os.read(self.master, 65536)
        return self.shown

    def expect(self, text):
        deadline = time.monotonic() + 30
        while text.encode() not in self.read():
            assert time.monotonic() < deadline, self.shown

    def type(self, text):
        os.write(self.master, text.encode())

    def exit_code(self):
        """Once it has ended, and has left the terminal as it found it."""
        wait_for(lambda: self.read() is None or self.process.poll() is not None, "co to end")
        self.read()
        assert termios.tcgetattr(self.slave) == self.settings
        return self.process.returncode


@pytest.fixture(scope="module")
def relay():
    with RelayProcess() as relay:
        yield relay


@pytest.fixture(scope="module")
def host(tmp_path_factory, relay):
    project = tmp_path_factory.mktemp("terminal")
    (project / "long.txt").write_text("".join(f"line {n}\n" for n in range(1, 501)))
    (project / ".env").write_text("TOKEN=canary\n")
    with Host(project, tmp_path_factory.mktemp("home"), "--relay", relay.url, "--relay-only", yaml=YAML) as host:
        yield host


def on_terminal(host, *words, options=()):
    return Screen(host, "call", "-t", *options, host.address, *words)


def caller(host, home, *options):
    assert host.co("trust", "add", address.load_or_create(home / ".co")["address"], *options).returncode == 0
    return home


def test_top_draws_and_quits(host):
    with on_terminal(host, "top") as screen:
        screen.expect("load average")
        screen.type("q")
        assert screen.exit_code() == 0


def test_less_pages_by_the_terminals_size(host):
    with on_terminal(host, "less", "long.txt") as screen:
        screen.expect("line 29")
        assert b"line 30" not in screen.shown
        screen.type("G")
        screen.expect("line 500")
        screen.type("q")
        assert screen.exit_code() == 0


def test_a_password_is_neither_shown_nor_logged(host):
    asking = "stty -echo; printf 'Password: '; read word < /dev/tty; stty echo; echo $TERM ${#word}; exit 7"
    with on_terminal(host, "sh", "-c", asking) as screen:
        screen.expect("Password: ")
        screen.type("hunter2\r")
        assert screen.exit_code() == 7
        assert b"xterm 7" in screen.shown and b"hunter2" not in screen.shown
    assert (host.audit()[-1]["args"]["command"].count("Password"), host.audit()[-1]["exit_code"]) == (1, 7)
    assert not [path for path in (host.project / ".co" / "audit").iterdir() if b"hunter2" in path.read_bytes()]


def test_a_resize_and_ctrl_c_reach_the_command(host):
    with on_terminal(host, "sh", "-c", "trap 'stty size' WINCH; stty size; while :; do sleep 0.02; done") as screen:
        screen.expect("30 100")
        termios.tcsetwinsize(screen.master, (41, 133))
        screen.expect("41 133")
        screen.type("\x03")
        assert screen.exit_code() == 130


@pytest.mark.parametrize("line", ["tty", "git log", "less long.txt | tty", "rm x"])
def test_an_entry_without_tty_gets_none(host, line):
    with on_terminal(host, line) as screen:
        assert screen.exit_code() == 126
        assert b"blocked" in screen.shown and b"/dev/pts" not in screen.shown


@pytest.mark.parametrize("way_out", ["link", signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT])
def test_the_terminal_is_restored_and_the_command_ended_on_every_way_out(host, way_out):
    full_screen = r"printf '\033[?1049h\033[?25l'; echo $$ > pid; echo ready; exec sleep 600"
    with Proxy(host.port) as proxy, on_terminal(host, "sh", "-c", full_screen, options=["--url", proxy.url]) as screen:
        screen.expect("ready")
        assert termios.tcgetattr(screen.slave) != screen.settings
        proxy.cut() if way_out == "link" else screen.process.send_signal(way_out)
        assert screen.exit_code() == (255 if way_out == "link" else 128 + way_out)
        assert b"\x1b[?25h\x1b[?1049l" in screen.shown
    wait_for(lambda: not is_alive(int((host.project / "pid").read_text())), "the command to end")


def test_a_shell_is_a_login_a_sandbox_or_refused(host, relay, tmp_path):
    seen = {}
    for name, options in {"root": [], "agent": ["--role", "coder"], "guest": []}.items():
        home = caller(host, tmp_path / name, "--name", name, *options)
        with Screen(host, "shell", "--relay", relay.url, host.address, home=home) as screen:
            screen.type("cat .env; sleep 600 & kill %1; echo $((6 * 7)); exit 5\r")
            seen[name] = screen.exit_code(), b"canary" in screen.shown, b"42" in screen.shown
            assert b"no job control" not in screen.shown
    assert seen == {"root": (5, True, True), "agent": (5, False, True), "guest": (126, False, False)}


def test_with_no_local_terminal_the_command_still_gets_one(host):
    done = host.call("sh", "-c", "test -t 0 && read word && echo got $word", options=["-t"], input=b"piped\n")
    assert (done.returncode, "got piped\r\n" in done.out) == (0, True)


@pytest.mark.parametrize("options", [["--json"], ["--detach"], ["--out", "x"], ["--tool", "add"], ["--ask"]])
def test_what_cannot_go_with_a_terminal_is_a_usage_error(host, options):
    assert host.call("top", options=["-t", *options]).returncode == 2
