"""What a newcomer gets from the wheel alone."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import connectonion
from connectonion import address as addresses
from connectonion.core.errors import missing_extra
from support.hosts import wait_for
from support.proxy import Proxy

pytestmark = pytest.mark.xdist_group("install")

HOST = """
from connectonion import Agent, host

def extract_data(page: int) -> dict:
    return {"page": page}

host(Agent("box", tools=[extract_data]), port=0, trust="careful", relay_url=None, bind="127.0.0.1")
"""
CALLER = """
import asyncio, sys
import connectonion

assert connectonion.__file__.startswith(sys.prefix)
remote = connectonion.connect(sys.argv[1], keys=None, relay_url=None, url=None)
print(remote.call("bash", command="echo pear | wc -c", timeout=60).text, end="")
print(asyncio.run(remote.call_async("extract_data", page=2, timeout=30)).text)
"""
ASK = "from connectonion import Agent; Agent('a', model='{}', api_key='dummy').input('hi')"
SELL = "from connectonion import Agent, host; host(Agent('a'), port=0, bind='127.0.0.1')"
USE_A_TOKEN = """
import pathlib, subprocess, sys
from connectonion import address, connect

keys = address.generate()
subprocess.run(["co", "init"], check=True)
pathlib.Path(".co/host.yaml").write_text("roles: {reader: {credentials: {T: {hosts: [a.test], from_env: T}}}}")
subprocess.run(["co", "trust", "add", keys["address"], "--role", "reader"], check=True)
with subprocess.Popen(["co", "host", "--port", "0", "--bind", "127.0.0.1"], stderr=subprocess.PIPE, text=True) as host:
    try:
        box = next(line for line in host.stderr if " co call " in line).split()[2]
        sys.exit(connect(box, keys=keys).call("bash", command="true").error)
    finally:
        host.terminate()
"""
NEEDS = [
    ("credentials", "cryptography", ["python", "-c", USE_A_TOKEN]),
    ("anthropic", "anthropic httpx2", ["python", "-c", ASK.format("claude-x")]),
    ("openai", "httpx2 openai", ["python", "-c", ASK.format("x")]),
    ("browser", "playwright", ["co", "browser", "open_browser"]),
    ("mcp", "mcp pyghostty", ["co", "mcp", "0x" + "ab" * 32]),
    ("ssh", "asyncssh", ["co", "ssh-config"]),
    ("stripe", "stripe", ["env", "CO_PAYMENT=10", "STRIPE_API_KEY=dummy", "python", "-c", SELL]),
    ("nats", "nats-py", ["co", "relay", "--port", "0", "--bind", "127.0.0.1", "--nats", "nats://127.0.0.1:1"]),
]


@pytest.fixture(autouse=True)
def outside_the_checkout(venv, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def output(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=60).stdout


def site_packages(venv):
    return next(venv.glob("lib/*/site-packages"))


def test_the_core_install_is_small(venv):
    assert 1 < len(list(site_packages(venv).glob("*.dist-info"))) <= 20
    assert sum(file.stat().st_size for file in site_packages(venv).rglob("*")) <= 50_000_000


def test_every_file_of_the_package_is_shipped(venv):
    def files(folder):
        return {str(file.relative_to(folder)) for file in folder.rglob("*.*") if file.suffix != ".pyc"}

    shipped = files(site_packages(venv) / "connectonion")
    assert shipped == files(Path(connectonion.__file__).parent)
    assert {"py.typed", "browser/aria.js", "browser/document.js", "proxy/fetch.cjs"} <= shipped
    assert os.access(site_packages(venv) / "connectonion/browser/start_chromium.sh", os.X_OK)


def test_the_main_job_runs():
    output("co", "init")
    output("co", "allow", "extract_data")
    with subprocess.Popen(["python", "-c", HOST]) as host:
        try:
            wait_for(lambda: json.loads(output("co", "status", "--json"))["running"], "the host")
            address = json.loads(output("co", "status", "--json"))["address"]
            assert output("python", "-W", "error", "-c", CALLER, address) == '5\n{"page": 2}\n'
            assert output("co", "call", address, "uname", "-s") == f"{os.uname().sysname}\n"
        finally:
            host.terminate()


@pytest.mark.parametrize(("extra", "packages", "command"), NEEDS, ids=[need[0] for need in NEEDS])
def test_a_missing_extra_gives_the_line_that_installs_it(venv, extra, packages, command):
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60)
    assert done.returncode != 0
    assert f"connectonion-exec[{extra}]" in done.stderr
    line = shlex.split(done.stderr.rpartition("Install it with: ")[2])
    assert line[:4] == ["uv", "pip", "install", "--python"]
    assert Path(line[4]).parent == venv / "bin"
    assert [Requirement(each).name for each in line[5:]] == packages.split()
    if extra == "nats":  # the one that is small enough to repack
        output(*line)
        output("python", "-c", "import connectonion.relay.nats")


def test_every_extra_is_tried():
    offered = metadata.metadata("connectonion-exec").get_all("Provides-Extra")
    assert set(offered) == {"all", *(extra for extra, _, _ in NEEDS)}


def test_where_there_is_pip_the_line_uses_it():
    assert " -m pip install 'mcp" in str(missing_extra("mcp", "co mcp"))


@pytest.mark.parametrize("installer", ["venv", "pipx", "uv tool", "uvx", "pip --user", "no compiler"])
def test_the_launcher_shares_however_it_was_installed(venv, box, installer, private_home, tmp_path, monkeypatch):
    wheels, programs = venv.parent / "wheels", private_home / ".local" / "bin"
    [wheel] = wheels.glob("connectonion_exec-*")
    python = os.path.realpath(sys.executable)  # outside any venv
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": wheels, "UV_CACHE_DIR": venv.parent / "uv"}
    for name in [name for name in os.environ if name.startswith(("XDG_", "PIPX_", "UV_TOOL", "PYTHONUSER"))]:
        monkeypatch.delenv(name)
    for name, value in {**offline, "UV_PYTHON": python, "CO_SHARE": "1", "PIP_BREAK_SYSTEM_PACKAGES": "1"}.items():
        monkeypatch.setenv(name, str(value))
    co = [programs / "co"]
    match installer:
        case "venv":
            co = [venv / "bin" / "co"]
        case "pipx":
            output("pipx", "install", "--backend", "uv", wheel)
        case "uv tool":
            output("uv", "tool", "install", wheel)
        case "uvx":
            co = ["uvx", "--quiet", "--from", wheel, "co"]
        case "pip --user":
            pip = sys.executable, "-m", "pip", "--python", python
            output(*pip, "install", "--user", "--ignore-installed", "--no-compile", wheel)
        case "no compiler":
            build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
            subprocess.run(build, cwd=Path(__file__).parents[3], env=os.environ | {"CC": "/no/cc"}, check=True)
            output("uv", "tool", "install", *tmp_path.glob("*-any.whl"))
    addresses.save(box.keys, private_home / ".co")
    with Proxy(box.port) as proxy:
        for _ in range(2):
            assert output(*co, "call", "--url", proxy.url, box.address, "echo", "hi") == "hi\n"
        assert proxy.connections == 1
    shutil.rmtree(private_home / ".co" / "share")
    report = json.loads(output(*co, "doctor", "--json", "--url", box.url, box.address))
    assert report["launcher"] == ("python" if installer == "no compiler" else "native")


def test_on_windows_the_install_needs_no_uvloop_and_co_points_to_wsl():
    [uvloop] = (each for each in map(Requirement, metadata.requires("connectonion-exec")) if each.name == "uvloop")
    assert not uvloop.marker.evaluate({"sys_platform": "win32"})
    windows = (
        "import sys; sys.platform = 'win32'; sys.modules.update(fcntl=None, resource=None, pwd=None, termios=None);"
        "from connectonion.cli.launcher import main; sys.exit(main())"
    )
    done = subprocess.run(["python", "-c", windows, "call", "box", "pwd"], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr.count("\n"), "WSL" in done.stderr) == (1, 1, True)
