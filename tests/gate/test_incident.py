"""An incident on a running host: an operator and the owner get true answers, and a guest gets no password."""

import os
import re
import shlex
import socket
import subprocess

import pytest

from connectonion import address
from support.hosts import Host

pytestmark = pytest.mark.xdist_group("incident")


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    root = tmp_path_factory.mktemp("incident").resolve()
    (root / "home/Documents").mkdir(parents=True)
    (root / "home/Documents/notes.txt").write_text("PASSWORD=CANARY\n")
    with Host(root / "project", root / "home", env={"PATH": f"{os.environ['PATH']}:/usr/sbin"}) as host:
        host.callers = {"owner": host.connect()}
        for name, options in {"operator": ["--role", "operator"], "guest": []}.items():
            keys = address.load_or_create(root / name / ".co")
            assert host.co("trust", "add", keys["address"], "--name", f"an-{name}", *options).returncode == 0
            host.callers[name] = host.connect(keys=keys)
        host.run = lambda name, command: host.callers[name].call("bash", command=command)
        yield host


@pytest.fixture(scope="module")
def service():
    """A process that holds a listening socket, with a password on its command line."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = ["sh", "-c", "read x", "--db-password=CANARY"]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()])
        process.port = listener.getsockname()[1]
    yield process
    process.communicate()


@pytest.mark.parametrize("name", ["operator", "owner"])
def test_the_lines_of_an_incident_answer_as_they_do_locally(host, service, name):
    key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout /dev/null"
    subprocess.run(f"openssl req -x509 {key} -subj /CN=shop -out cert.pem".split(), cwd=host.project, check=True)
    pid, port = service.pid, service.port
    exact = f"""ss -Hltnp sport = :{port}; lsof -nPt -i :{port}; netstat -ltnp | grep ':{port} '; cat /proc/{pid}/limits
        grep ^Name /proc/{pid}/status; ps -o exe -p {pid}; ip -br a show lo; ip route; getent hosts localhost; last -n 3
        mount -t proc; lsblk -o NAME; dpkg -l dpkg; openssl x509 -noout -subject -in cert.pem; vmstat 1 1 | wc -l
        systemctl cat no-such; w -h no-such; dmesg -T | head -n 1; echo a b | awk '{{print $2}}'; cat /proc/swaps"""
    for line in re.split("; |\n +", exact):
        local = subprocess.run(line, shell=True, cwd=host.project, env=host.env, capture_output=True)
        result = host.run(name, line)
        assert (result.exit_code, result.stdout) == (local.returncode, local.stdout), (line, result.error)
    assert f"pid={pid}," in host.run(name, f"ss -ltnp sport = :{port}").text


def test_a_guest_sees_no_password_of_a_process(host, service):
    pid = service.pid
    assert "--db-password=CANARY" in host.run("owner", f"ps -p {pid} -o args").text
    for name in ("guest", "operator"):
        assert "--db-password=***\n" in host.run(name, f"ps aux | grep ' {pid} '").text
        assert host.run(name, f"true; ps -p {pid} -o args= | cut -c 27-").text == "=***\n"
        for line in (f"cat /proc/{pid}/cmdline", f"cat < /proc/{pid}/task/{pid}/cmdline", f"grep -ra = /proc/{pid}"):
            result = host.run(name, line)
            assert not result.ok and "CANARY" not in result.text, line
    assert host.run("operator", "pgrep -cf db-password=CANAR[Y]$").stdout == b"0\n"


@pytest.mark.parametrize(
    "line",
    [
        "pgrep sh | xargs ps -p",
        "pgrep sh | xargs -n 1 -I{} sh -c 'ps -p {}'",
        "pgrep sh | xargs -I % cat /proc/%/status",
        """pgrep sh | awk '{system("lsof -p " $1)}'""",
        "echo dpkg | xargs dpkg -l",
    ],
)
def test_a_sandboxed_entry_never_passes_its_sandbox_off_as_the_machine(host, line):
    result = host.run("operator", line)
    assert result.error_kind == "blocked" and "cannot see the machine" in result.error


def test_a_word_that_only_names_such_a_program_is_no_reason_to_refuse(host):
    assert host.run("operator", "echo top | xargs echo ps | awk '/mount|ps/ {print $2}'").text == "top\n"


def test_a_default_guest_gets_names_anywhere_and_contents_only_in_the_project(host):
    for line in (
        "ls ~/Documents",
        "du -a ~/Documents",
        "stat ~/Documents/*",
        "find ~ -name '*.txt'",
        "tree ~/Documents",
    ):
        assert "notes.txt" in host.run("guest", line).text, line
    assert "notes.txt" in host.run("guest", "rg --files ~/Documents").text
    for line in (
        *(f"{program} ~/Documents/notes.txt" for program in ("wc", "md5sum", "file", "sort", "tree --fromfile")),
        *("grep -r PASSWORD ~/Documents ~/.bashrc", "rg PASSWORD ~/Documents", "diff -rN . ~/Documents"),
        *("find ~ -print0 | wc --files0-from=-", "echo 0 x | md5sum -c", "tree --info ~", "cd ~ && npm ls"),
    ):
        assert host.run("guest", line).error_kind == "blocked", line
    result = host.run("guest", "cd ~/Documents && rg PASSWORD")
    assert not result.ok and result.text == "" and b"skipped 1 unreadable path" in result.stderr


def test_rg_says_nothing_of_folders_when_it_searches_its_stdin(host):
    (host.project / "terraform.tfstate").write_text("CANARY\n")
    assert host.run("guest", "rg CANARY").stderr == b"co: rg skipped 1 secret: terraform.tfstate\n"
    result = host.run("guest", "echo a | rg a")
    assert (result.stdout, result.stderr) == (b"a\n", b"")


@pytest.mark.parametrize(
    "line", ["dpkg -l dpkg", "dpkg-query -W dpkg", "getent passwd root", "tac ~/Documents/notes.txt"]
)
def test_following_a_refusals_advice_gives_the_true_answer(host, line):
    advice = re.search("co (allow .*)", host.run("guest", line).error)[1]
    assert host.co(*shlex.split(advice)).returncode == 0
    assert host.run("guest", line).stdout == subprocess.check_output(line, shell=True, env=host.env)
