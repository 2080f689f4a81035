"""What a release stored keeps opening, and what a newer one stored is refused and left as it is."""

import fcntl
import json
import re
import shutil
import sqlite3
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import pytest

from browser.browsing import Browser, Site
from connectonion import address
from connectonion.config.load import load_settings
from connectonion.config.settings import Payment
from connectonion.protocol import invitation
from connectonion.state import running
from connectonion.trust.admission import Trust
from connectonion.trust.store import TrustStore
from support.hosts import co

SAMPLES = Path(__file__).with_name("stored") / "0.1"
BOX = "0x54ff7e165926bca30e8b1535f22c053a0e0e2ca6d5a445a149bde23d90c6ee1e"
ALICE, BOB, EVE, PAYER = (address.from_seed(bytes([n]) * 32) for n in (1, 2, 3, 4))
TOKEN = (SAMPLES / "invite.txt").read_text()
CONVERSATION = {"session_id": "a40a433dc241931f3e92b2dada6edd22"}
REQUEST = "approvals/898db3ca.json"
RETELLING_HOST = """
from types import SimpleNamespace as Object
from connectonion import Agent, host

def complete(messages, tools=None):
    said = [m["content"] or m["tool_calls"][0]["id"] for m in messages if m["role"] != "system"]
    return Object(content=" / ".join(said))

host(Agent("box", llm=Object(complete=complete)), port=PORT, bind="127.0.0.1")
"""


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(SAMPLES / "project", tmp_path / ".co").parent


@pytest.fixture
def user(private_home):
    """Its remote and relay are only listed, and never dialled."""
    return shutil.copytree(SAMPLES / "user", private_home / ".co")


def listed(*words, cwd=None):
    done = co(*words, "--json", cwd=cwd)
    assert (done.returncode, done.err) == (0, "")
    return [json.loads(line) for line in done.out.splitlines()] if words[0] == "log" else json.loads(done.out)


def stored(name):
    return json.loads((SAMPLES / name).read_text())


def test_keys_and_their_phrases():
    host, user = address.load(SAMPLES / "project"), address.load(SAMPLES / "user")
    assert host["address"] == BOX != user["address"]
    for keys in (host, user):
        assert address.recover(keys["seed_phrase"])["address"] == keys["address"]


def test_the_last_good_settings_repair_a_broken_file(tmp_path):
    (tmp_path / ".co").mkdir()
    shutil.copy(SAMPLES.with_name("0.2") / "project/host.last-good.yaml", tmp_path / ".co")
    (tmp_path / ".co/host.yaml").write_text("permissions: [")
    assert co("policy", "apply", "-", cwd=tmp_path, input=b"secrets: [keys]").returncode == 0
    settings = load_settings(str(tmp_path))
    assert (settings.secrets, settings.write, settings.warnings) == (("keys",), ("uploads",), ())
    assert (settings.permissions[0].sandbox, settings.roles["builder"].network) == (True, ("mirror.example.com",))


def test_host_yaml(project):
    settings = load_settings(project)
    assert (settings.name, settings.trust, settings.port, settings.warnings) == ("box", "careful", 8000, ())
    assert (settings.secrets, settings.pass_env) == (("config/credentials.json",), ("KUBECONFIG",))
    assert (settings.limits.call_seconds, settings.limits.request_bytes) == (3600, 8 << 20)
    assert (settings.payment, settings.browser.sites) == (Payment(Decimal("2.5"), "eur"), ("shop.example",))
    assert [(e.pattern, e.allowed, e.reason, e.any_args, e.callers, e.expires_at) for e in settings.permissions] == [
        ("Bash(printf shared *)", True, "for everyone", False, (), None),
        ("Bash(printf hers)", True, "", False, ("alice",), pytest.approx(4951801060, abs=1)),
        ("Bash(sort *)", True, "", True, (), None),
        ("Bash(ps *)", False, "", False, (), None),
    ]


def test_callers_invites_and_payments(project):
    assert {(row["address"], row["name"], row["role"]) for row in listed("trust", "list", cwd=project)} == {
        (ALICE["address"], "alice", "approver"),
        (BOB["address"], "bob", "trusted"),
        (EVE["address"], None, "blocked"),
        (PAYER["address"], None, "paid"),
        (None, "carol", "invited"),
    }
    assert TrustStore.read(project).payments == {"cs_sample": PAYER["address"]}


def test_grants(project):
    assert listed("grants", "list", cwd=project) == stored("project/grants.json")["grants"]


def test_the_audit_log(project):
    assert [(c["name"], c["args"]["command"], c["decision"], c["exit_code"]) for c in listed("log", cwd=project)] == [
        ("bob", "printf pear", "blocked", None),
        (None, "printf pear", "blocked", None),
        ("alice", "printf pear", "allowed", 0),
        ("alice", "echo hello", "allowed", 0),
        ("alice", "rm fruit.txt", "blocked", None),
        ("bob", "printf granted", "allowed", 0),
    ]
    events = [record["event"] for record in listed("log", "--events", cwd=project) if record.get("event")]
    assert events == ["onboarded"] * 2 + ["approval_requested", "approval_ended"] * 2


def test_the_audit_log_of_copies_jobs_and_changes(tmp_path):
    shutil.copytree(SAMPLES.with_name("0.2") / "project/audit", tmp_path / ".co/audit")
    calls = [(call["call_kind"], call["exit_code"], call["ended_by"]) for call in listed("log", cwd=tmp_path)]
    assert calls == [("copy", None, None), (None, 143, None), (None, None, "revoked")]
    events = [record["event"] for record in listed("log", "--events", cwd=tmp_path) if record.get("event")]
    assert events == ["trust_changed", "policy_changed", "job_killed", "trust_changed"]


def test_the_audit_log_of_masks_and_forwards(tmp_path):
    shutil.copytree(SAMPLES.with_name("0.3") / "project/audit", tmp_path / ".co/audit")
    command, forward = listed("log", cwd=tmp_path)
    assert command["masked"] and command["args"]["command"].endswith("TOKEN=*** true")
    assert (forward["call_kind"], forward["args"]) == ("forward", {"host": "localhost", "port": 18444})


def test_a_replaced_key_its_home_and_an_admins_invite(tmp_path, user, start_host):
    newer = SAMPLES.with_name("0.3")
    shutil.copytree(SAMPLES / "project/keys", tmp_path / ".co/keys")
    shutil.copy(newer / "project/trust.json", tmp_path / ".co")
    shutil.copytree(newer / "user/kept", user / "kept")
    assert TrustStore.read(tmp_path).caller(BOB["address"]).former_addresses == (ALICE["address"],)
    host, token = start_host(project=tmp_path), (newer / "invite.txt").read_text().strip()
    assert host.connect(keys=BOB).call("bash", command="cat ~/note").text == "kept\n"
    trust = Trust(str(tmp_path), owners=[], level="careful", host_address=BOX)
    assert trust.onboard(EVE["address"], {"invite_code": invitation.decode(token)[1]}, "ip").role == "admin"


def test_a_waiting_request(project):
    with open(project / ".co" / REQUEST) as held:
        fcntl.flock(held, fcntl.LOCK_EX)  # as its host would
        [request] = listed("approvals", cwd=project)
    assert {"version": 1, **request} == stored(f"project/{REQUEST}")


def test_remotes_and_the_default_relay(user):
    assert listed("remote", "list") == [
        {"name": "box", "key": None, "via": None, **stored("user/remotes.json")["remotes"]["box"]}
    ]
    assert co("remote", "relay").out == "ws://127.0.0.1:8800\n"


def test_a_remote_that_is_reached_via_another(user):
    shutil.copy(SAMPLES.with_name("0.3") / "user/remotes.json", user)
    assert [(row["name"], row["via"], row["urls"]) for row in listed("remote", "list")] == [
        ("box", None, ["ws://192.0.2.2:8000"]),
        ("inner", "box", ["ws://198.51.100.2:8000"]),
    ]


def test_the_record_of_a_running_host(user):
    with open(user / "hosts" / f"{BOX}.lock", "w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert {"version": 1, **running.find(BOX)._asdict()}.items() >= stored(f"user/hosts/{BOX}.json").items()
        renew(user / "hosts" / f"{BOX}.json")
        assert running.find(BOX) is None


@pytest.mark.parametrize("release", ["0.2", "0.3"])
def test_the_record_of_a_running_host_with_a_sandbox(user, release):
    sample = shutil.copy(SAMPLES.with_name(release) / "user/running-host.json", user / "hosts" / f"{BOX}.json")
    with open(user / "hosts" / f"{BOX}.lock", "w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert {"version": 1, **running.find(BOX)._asdict()}.items() >= json.loads(sample.read_text()).items()


def test_the_invite_token():
    code = "5b8dbc4f8461c7de4429ead6451116da"
    assert invitation.decode(TOKEN) == (BOX, code, ("ws://127.0.0.1:8000",), "ws://127.0.0.1:8800", "box")
    assert "newer release" in co("join", TOKEN.replace("co1_", "co2_")).err


def test_a_host_carries_on_from_all_of_it(project, start_host):
    host = start_host(project=project, script=RETELLING_HOST)
    assert host.connect(keys=BOB).call("bash", command="printf granted").text == "granted"
    assert host.connect(keys=EVE).call("bash", command="uname").error_kind == "auth"
    alice, carol = host.connect(keys=ALICE), host.connect(keys=address.generate())
    alice.current_session = CONVERSATION
    assert alice.input("again").text == "print a fruit / call_1 / pear / It printed pear. / again"
    assert carol.input("hi", on_onboard=lambda *_: {"invite_code": TOKEN.strip()}).text == "hi"
    assert len(host.audit()) == 7


def test_browser_logins(user):
    with Site() as site, Browser(user.parent) as browser:
        for forget_and_load in (False, True):
            if forget_and_load:
                browser("cookies", "clear")
                browser("cookies", "load", SAMPLES / "browser-state.json")
            browser("--headless", "go_to", f"{site.url}/me")
            assert browser("get_text") == "Cookies: user=ada"


def renew(path):
    """Make it look like the work of a later release."""
    if path.suffix == ".db":
        with closing(sqlite3.connect(path)) as database:
            database.execute("PRAGMA user_version = 2")
    else:
        text, count = re.subn(r'(version"?: ?)1', r"\g<1>9", path.read_text())
        assert count
        path.write_text(text)
    return path.read_bytes()


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("project/host.yaml", "allow extract_data"),
        ("project/host.yaml", "host --port 0 --bind 127.0.0.1 --relay="),
        ("project/trust.json", "trust remove alice"),
        ("project/grants.json", "grants revoke 33b3bb6f"),
        ("project/audit/audit.jsonl", "log"),
        ("user/remotes.json", "remote remove box"),
        ("user/config.json", "remote relay --unset"),
        ("user/browser_profile/co-session-cookies.json", "browser --headless open_browser"),
    ],
)
def test_a_newer_format_is_refused_and_left_alone(project, user, name, command):
    folder, _, name = name.partition("/")
    path = {"project": project / ".co", "user": user}[folder] / name
    before = renew(path)
    done = co(*command.split(), cwd=project)
    assert done.returncode == 1
    assert "from a newer release" in done.err
    assert path.read_bytes() == before


def test_a_newer_request_cannot_be_approved(project):
    before = renew(path := project / ".co" / REQUEST)
    with open(path) as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "from a newer release" in co("approve", path.stem, cwd=project).err
    assert path.read_bytes() == before


def test_newer_conversations_are_refused_and_left_alone(project, start_host):
    before = renew(path := project / ".co" / "conversations.db")
    with pytest.raises(ConnectionError, match="from a newer release"):
        start_host(project=project, script=RETELLING_HOST).connect().input("hi")
    assert path.read_bytes() == before


def test_jobs(tmp_path, start_host):
    shutil.copytree(SAMPLES.with_name("0.2") / "project" / "jobs", tmp_path / ".co" / "jobs")
    host = start_host(project=tmp_path, yaml="limits: {job_keep_seconds: 100000d}\n")
    host.co("trust", "add", ALICE["address"])
    remote = host.connect(keys=ALICE)
    done = remote.start("bash", command="sh -c 'echo out; echo err >&2; exit 3'", job_name="migrate-42").wait()
    assert (done.stdout, done.stderr, done.exit_code) == (b"out\n", b"err\n", 3)
    assert [(job.id, job.state) for job in remote.jobs()] == [("migrate-42", "done"), ("cut", "lost")]


def test_jobs_with_leftovers_or_a_terminal(tmp_path, start_host):
    shutil.copytree(SAMPLES.with_name("0.3") / "project" / "jobs", tmp_path / ".co" / "jobs")
    host = start_host(project=tmp_path, yaml="limits: {job_keep_seconds: 100000d}\n")
    host.co("trust", "add", ALICE["address"])
    jobs = host.connect(keys=ALICE).jobs()
    ended = [(job.id, job.kill().ok, job.wait().stdout, job.exit_code) for job in jobs]
    assert ended == [("build-7", True, b"out\n", 3), ("screen", True, b"", 4)]


def test_a_newer_job_is_refused_and_left_alone(tmp_path):
    jobs = shutil.copytree(SAMPLES.with_name("0.2") / "project" / "jobs", tmp_path / ".co" / "jobs")
    before = renew(path := next(jobs.glob("*/job.json")))
    done = co("host", "--port", "0", "--bind", "127.0.0.1", cwd=tmp_path)
    assert (done.returncode, "from a newer release" in done.err) == (1, True)
    assert path.read_bytes() == before
