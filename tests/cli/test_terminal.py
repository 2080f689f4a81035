"""`co call -t` and `co shell`, driven through a real pseudo-terminal."""

import os
import re
import select
import signal
import subprocess
import termios
import time
from contextlib import suppress

import pytest

from connectonion import address
from support.hosts import CO, Host, is_alive, wait_for
from support.proxy import Faults, Proxy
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
SLEEPER = ("sh", "-c", "echo $$ ready; exec sleep 600")


class Screen:
    """`co ARGS` as the session leader of a new terminal, on which a test types."""

    def __init__(self, host, *args, home=None, stty=()):
        self.master, self.slave = os.openpty()
        termios.tcsetwinsize(self.slave, (30, 100))
        if stty:
            subprocess.run(["stty", *stty], stdin=self.slave, check=True)
        self.settings, self.shown = termios.tcgetattr(self.slave), b""
        env = {**host.env, "TERM": "xterm", **({"HOME": str(home)} if home else {})}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.slave)
        self.process = subprocess.Popen(["setsid", "--ctty", CO, *args], env=env, **streams)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        with suppress(OSError):  # a test has closed the window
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
    (program := tmp_path_factory.mktemp("toolchain") / "built-here").write_text("echo from the toolchain")
    program.chmod(0o755)
    options = {"yaml": YAML, "env": {"PATH": f"{program.parent}:{os.environ['PATH']}"}}
    with Host(project, tmp_path_factory.mktemp("home"), "--relay", relay.url, "--relay-only", **options) as host:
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


@pytest.mark.parametrize("way_out", ["escape", signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT])
def test_the_terminal_is_restored_and_the_command_ended_on_every_way_out(host, way_out):
    full_screen = r"printf '\033[?1049h\033[?25l'; echo $$ > pid; echo ready; exec sleep 600"
    with on_terminal(host, "sh", "-c", full_screen) as screen:
        screen.expect("ready")
        assert termios.tcgetattr(screen.slave) != screen.settings
        screen.type("\r~.") if way_out == "escape" else screen.process.send_signal(way_out)
        assert screen.exit_code() == (255 if way_out == "escape" else 128 + way_out)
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


def pid_shown(screen):
    screen.expect("ready")
    return int(re.search(rb"(\d+) ready", screen.shown)[1])


def test_keys_and_output_arrive_exactly_once_through_faults_and_a_killed_relay(host, relay):
    echo = """stty raw -echo; echo ready
        while read n; do echo $n >> typed; seq ${n}000 ${n}299; [ $n = 399 ] && exit 6; done"""
    lines = [f"{number}\n" for number in range(100, 400)]
    with Proxy(relay.port) as proxy:
        options = ["--url", "ws://127.0.0.1:1", "--relay", proxy.url]
        with on_terminal(host, "sh", "-c", echo, options=options) as screen:
            screen.expect("ready\n")
            proxy.tamper = faults = Faults(0.02, longest_stall=0.1)
            for number, line in enumerate(lines):
                screen.type(line)
                screen.read(0.003)
                if number == 100:
                    relay.kill()
                elif number == 150:
                    relay.start()
                elif number % 50 == 0:
                    screen.expect(f"{line.strip()}299")
            assert screen.exit_code() == 6
    shown, notices = re.subn(rb"\r\nco: the link is lost; reconnecting[^\n]*\n", b"", screen.shown)
    assert (host.project / "typed").read_text() == "".join(lines)
    assert shown.decode() == "ready\n" + "".join(f"{line.strip()}{n:03}\n" for line in lines for n in range(300))
    assert notices >= 2 and faults.struck["cut"] + faults.struck["corrupt"]


def test_a_command_that_ends_while_the_link_is_down_loses_no_output(host):
    with Proxy(host.port) as proxy:
        line = "echo $$ ready; until [ -e down ]; do sleep 0.02; done; seq 30000; exit 4"
        with on_terminal(host, "sh", "-c", line, options=["--url", proxy.url]) as screen:
            pid, proxy.tamper = pid_shown(screen), lambda *_: None
            proxy.cut()
            screen.expect("reconnecting")
            (host.project / "down").touch()
            wait_for(lambda: not is_alive(pid), "the command to end")
            proxy.tamper = None
            assert screen.exit_code() == 4
    assert screen.shown.endswith(b"~ .\r\n" + b"".join(b"%d\r\n" % n for n in range(1, 30001)))


@pytest.mark.parametrize("seconds", [0, 0.3])
def test_past_terminal_reconnect_seconds_both_ends_give_up(host, seconds):
    host.write_yaml(YAML + f"limits: {{terminal_reconnect_seconds: {seconds}}}")
    try:
        with Proxy(host.port) as proxy, on_terminal(host, *SLEEPER, options=["--url", proxy.url]) as screen:
            pid, proxy.tamper = pid_shown(screen), lambda *_: None
            proxy.cut()
            assert screen.exit_code() == 255
        wait_for(lambda: not is_alive(pid), "the command to end")
    finally:
        host.write_yaml(YAML)


def test_the_escape_leaves_at_once_while_the_link_is_silent_and_a_tilde_can_be_typed(host):
    with (
        Proxy(host.port) as proxy,
        on_terminal(host, "sh", "-c", "echo ready; exec cat", options=["--url", proxy.url]) as screen,
    ):
        screen.expect("ready")
        screen.type("~~.a~.\r~b\r")
        screen.expect("~.a~.\r\n~b\r\n")
        proxy.flowing.clear()
        screen.type("~.")
        screen.expect("The host may not have heard")
        assert screen.exit_code() == 255


def test_the_escape_ends_the_command_while_the_link_holds(host):
    with on_terminal(host, "sh", "-c", "echo $$ ready; exec cat") as screen:
        pid = pid_shown(screen)
        screen.type("~.")
        screen.expect("co: you left")
        assert screen.exit_code() == 255
    wait_for(lambda: not is_alive(pid), "the terminal to end")


def test_closing_the_window_ends_a_terminal_but_not_a_job(host):
    pids = []
    for options in (["--job", "window"], []):
        with on_terminal(host, "sh", "-c", "echo $$ ready; exec cat", options=options) as screen:
            pids.append(pid_shown(screen))
            os.close(screen.master)
            screen.master = -1
            screen.process.wait(30)
    wait_for(lambda: not is_alive(pids[1]), "the terminal to end")
    assert is_alive(pids[0]) and host.co("job", "kill", host.address, "window").returncode == 0


def test_a_job_under_a_terminal_runs_on_is_redrawn_and_writes_nothing_to_disk(host):
    line = r"""echo $$ ready; printf '\033[?1049h\033[6n'; trap 'echo drawn at $(stty size)' WINCH
        until [ -e away ]; do sleep 0.02; done; seq 200000; echo > printed
        until read word; do :; done; echo got $word; exit 3"""
    with on_terminal(host, "sh", "-c", line, options=["--job", "work"]) as first:
        pid = pid_shown(first)
        first.type("~.")
        assert (first.exit_code(), b"co job attach" in first.shown) == (255, True)
    (host.project / "away").touch()
    wait_for((host.project / "printed").exists, "the job to run on")
    with on_terminal(host, "sh", "-c", line, options=["--job", "work"]) as second:
        second.expect("drawn at 30 100")
        assert second.shown.startswith(b"\x1b[?1049h") and b"\r\n200000\r\n" in second.shown
        with Screen(host, "job", "attach", host.address, "work") as third:
            third.expect("200000")
            assert (second.exit_code(), b"somewhere else" in second.shown, is_alive(pid)) == (1, True, True)
            third.type("hunter2\r")
            assert (third.exit_code(), b"got hunter2" in third.shown) == (3, True)
    stored = b"".join(path.read_bytes() for path in (host.project / ".co").rglob("*") if path.is_file())
    assert b"hunter2" not in stored and b"199999" not in stored


def test_a_question_to_the_terminal_is_not_asked_again_on_attaching(host):
    line = r"printf 'a\033[6nb\033[cc\033]11;?\007d'; echo $$ ready; exec cat"
    with on_terminal(host, "sh", "-c", line, options=["--job", "asks"]) as first:
        first.expect("ready")
    with Screen(host, "job", "attach", host.address, "asks") as second:
        second.expect("ready")
        second.type("\x04")
        assert (second.exit_code(), second.shown[:4]) == (0, b"abcd")


@pytest.mark.parametrize(("stty", "keys"), [((), "né\x7fa\r"), (("erase", "^H", "kill", "^X"), "zz\x18n日\x08a\r")])
def test_the_terminals_own_settings_are_sent(host, stty, keys):
    with Screen(host, "call", "-t", host.address, "sh -c 'echo ready; head -n 1 | od -An -tx1'", stty=stty) as screen:
        screen.expect("ready")
        screen.type(keys)
        screen.expect(" 6e 61 0a")


def test_after_ctrl_c_little_more_is_shown_on_a_slow_terminal(host):
    with on_terminal(host, "sh", "-c", "exec yes") as screen:
        for _ in range(40):
            os.read(screen.master, 5000)
            time.sleep(0.01)
        screen.type("\x03")
        time.sleep(0.3)
        assert (screen.exit_code(), len(screen.shown) < 400_000) == (130, True)


def test_a_shell_has_the_hosts_path_and_ends_with_its_entry(host, relay, tmp_path):
    home = caller(host, tmp_path, "--name", "temp")
    host.co("allow", "bash", "--for", "temp")
    with Screen(host, "shell", "--relay", relay.url, host.address, home=home) as screen:
        screen.type("built-here; echo $$ re''ady\r")
        pid = pid_shown(screen)
        assert b"from the toolchain" in screen.shown
        assert host.co("allow", "--remove", "bash", "--for", "temp").returncode == 0
        assert (screen.exit_code(), b"took away" in screen.shown, is_alive(pid)) == (126, True, False)


@pytest.mark.parametrize("options", [["--json"], ["--detach"], ["--out", "x"], ["--tool", "add"], ["--ask"]])
def test_what_cannot_go_with_a_terminal_is_a_usage_error(host, options):
    assert host.call("top", options=["-t", *options]).returncode == 2
