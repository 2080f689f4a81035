"""What a guest learns of other processes' command lines, from the real programs."""

import os
import shlex
import subprocess

import pytest

from connectonion.gate.guards.request import Unsafe
from connectonion.helper.masked import command_for

pytestmark = pytest.mark.xdist_group("processes")  # or each worker's shells would show in the others' listings

# The ends of some command lines as they are, and as a guest must see them.
LINES = {
    "--db-password=CANARY-one --port 80": "--db-password=*** --port 80",
    "postgres://me:CANARY-two@db/shop é": "postgres://***@db/shop é",
    "--api-token 'two\twords CANARY' -v": "--api-token *** -v",
    "'SECRET_KEY=a CANARY' plain": "SECRET_KEY=*** plain",
}


def waiting_shells(lines):
    processes = [subprocess.Popen(["sh", "-c", "read x", *shlex.split(line)], stdin=subprocess.PIPE) for line in lines]
    yield ",".join(str(process.pid) for process in processes)
    for process in processes:
        process.communicate()


@pytest.fixture(scope="module")
def pids():
    yield from waiting_shells(LINES)


@pytest.fixture(scope="module")
def harmless_twins():
    """Processes whose command lines really are what the others' must look like."""
    yield from waiting_shells(LINES.values())


@pytest.fixture
def guest(pristine):
    return pristine.as_guest()


@pytest.mark.parametrize(
    "options",
    [
        "-o args",
        "o user,cmd:9 --forest",
        "-o user,args,ppid",
        "-o args:36=LINE,comm -o cmd=",
        "--format=command:42=,ppid=",
        "-o ppid,args --cols 44",
        "--no-headers -o ppid,cmd,user,cmd",
    ],
)
def test_ps_prints_just_what_it_would_of_processes_without_the_passwords(guest, pids, harmless_twins, options):
    code, stdout, stderr = guest.guarded(f"ps {options} -q {pids}".replace("--forest -q", "--forest -p"))
    expected = guest.bare(f"ps {options} -q {harmless_twins}".replace("--forest -q", "--forest -p"))[1]
    assert (code, stderr) == (0, "")
    assert sorted(map(str.rstrip, stdout.splitlines())) == sorted(map(str.rstrip, expected.splitlines()))


@pytest.mark.parametrize(
    "line", ["ps aux", "ps -auxww", "ps -ef", "ps -u -p {}", "ps axl", "top -bcn1 -w512 -p {}", "top -c -w512 -p {}"]
)
def test_every_listing_is_masked(guest, pids, line):
    code, stdout, _ = guest.guarded(line.format(pids))
    assert code == 0 and "CANARY-" not in stdout and "words CANARY" not in stdout
    for masked in LINES.values():
        assert f"sh -c read x {masked}\n" in stdout


@pytest.mark.parametrize("line", ["ps aux", "ps -ef", "ps axl"])
def test_a_listing_leaves_out_its_own_masker(guest, line):
    line += " --cols 4001"  # tells this masker from those of other tests
    guarded, listing = guest.guard(line), guest.guarded(line)[1]
    assert f" {' '.join(guarded.argv)}\n" in listing
    assert f"main(*{guarded.masking!a})" not in listing


def test_top_cuts_a_line_only_once_it_is_masked(guest, pids):
    rows = guest.guarded(f"top -bc -n1 -w 104 -p {pids}")[1]
    assert "postgres://***@db" in rows and "CA" not in rows and max(map(len, rows.splitlines())) == 104


@pytest.mark.parametrize(
    "options",
    [
        *("--sort=args", "-k -cmd", "k+command", "axOc", "-u --sort args", "-auxk args"),
        *("-O args", "-o '%p %a'", "-o BSD_u", "-axo FB_", "--cols x"),
    ],
)
def test_ps_cannot_sort_or_cut_by_what_is_masked(guest, options):
    with pytest.raises(Unsafe):
        guest.guard(f"ps {options}")


def test_a_value_cannot_be_read_again_as_options(guest, pids):
    for options in ("-goargs:44,pid", "-g oFB_,pid", "-g Oc"):
        assert guest.guarded(f"ps {options} -p {pids}")[:2] == (1, "")


def test_a_pgrep_pattern_cannot_test_a_guess(guest, pids, harmless_twins):
    assert guest.bare("pgrep -cf db-password=CANARY-[o]")[1] == "1\n"
    for guess in ("db-password=CANARY-[o]", "me:[C]ANARY-t", "db-password=.{10}[[:space:]]--port"):
        assert guest.guarded(f"pgrep -cf {guess}")[:2] == (1, "0\n")
    assert pids.split(",")[0] in guest.guarded("pgrep -vf db-password=CANARY-[o]")[1].split()
    assert guest.guarded("pgrep -f '('")[0] == 2
    with pytest.raises(Unsafe, match="not a program's name"):
        guest.guard("pidof 'app --password=guess'")


@pytest.mark.parametrize("options", ["-f", "-fl", "-fd,", "-fc", "-fn", "-fo", "-fi", "-fx"])
def test_pgrep_otherwise_answers_as_it_does_for_the_owner(guest, pids, options):
    line = f"pgrep -P {os.getpid()} {options} '^sh -c read x .*(PORT 80|plain|-v)'"
    assert guest.guarded(line) == guest.bare(line)
    assert guest.bare(line)[0] == 0


def test_pgrep_lists_masked_lines(guest, pids):
    rows = guest.guarded("pgrep -ax sh")[1]
    for pid, masked in zip(pids.split(","), LINES.values(), strict=True):
        assert f"{pid} sh -c read x {masked}\n" in rows


def test_the_owner_sees_command_lines_whole(pristine, pids):
    assert "--db-password=CANARY-one" in pristine.guarded(f"ps -o args --sort args -p {pids}")[1]


def test_busybox_ps_is_masked_too(project, pids):
    project.use("busybox")
    project = project.as_guest()
    assert "--api-token *** -v\n" in project.guarded("ps -o pid,args")[1]
    for line in ("ps -o args,pid", "top -bn1"):
        with pytest.raises(Unsafe, match="masked"):
            project.guard(line)


@pytest.mark.parametrize(
    ("line", "printed", "masked"),
    [
        (
            "systemctl cat a",
            'Environment="A=x y=z" B=1 \\\n C=2\nUser=me',
            "Environment=A=*** B=*** \\\n C=***\nUser=me",
        ),
        ("systemctl status a", "└─7 app --token=abc -v", "└─7 app --token=*** -v"),
        ("journalctl -o verbose", "    _CMDLINE=app --token abc -v", "    _CMDLINE=app --token *** -v"),
        ("journalctl -o json", '{"_CMDLINE":"app --token=abc","A":"b"}', '{"_CMDLINE":"app --token=***","A":"b"}'),
        ("pip freeze", "-e git+https://me:abc@host/a.git#egg=a", "-e git+https://***@host/a.git#egg=a"),
        ("w", f"me pts/0 {'x' * 480} psql postgres://me:abc", f"me pts/0 {'x' * 480} psql postgres://***"),
    ],
    ids=lambda value: value[:20],
)
def test_other_programs_that_print_command_lines_are_masked(guest, line, printed, masked):
    """A test machine runs no systemd and has no logins, so `echo` prints their rows."""
    command = command_for(guest.guard(line).masking, "echo", [printed])
    assert guest.run(command, ".", {})[:2] == (0, f"{masked}\n")
