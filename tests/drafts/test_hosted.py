"""Drafts on a real host: the caller is in its sandbox, and the checkpoints come by themselves."""

import asyncio
import json
import os
import sys

import pytest

from connectonion import address
from mcp import Client, StdioServerParameters
from support.drafts import Owned, contents, numbered, on_a_terminal, write_files
from support.hosts import CO, Host, co, wait_for

pytestmark = pytest.mark.xdist_group("hosted-drafts")

FILES = {
    "shop.py": numbered("# top") + "def total(a, b):\n    return a - b\n" + numbered("# middle") + "NAME = 'shpo'\n",
    "test_shop.py": "import shop\n\nassert shop.total(1, 2) == 3 or shop.NAME == 'shop'\nprint('passed')\n",
    ".gitignore": ".env\n*.db\n__pycache__/\n.husky/_\n.venv/\nnode_modules/\nbuild/\ndata/\n",
}
YAML = "roles: {coder: {read: [data]}}\n"
UNTRACKED = {
    ".env": "TOKEN=CANARY\n",
    "app.db": "rows\n",
    "notes.md": "mine\n",
    ".venv/pyvenv.cfg": "",
    "node_modules/pkg/.env": "TOKEN=CANARY-dependency\n",
    "data/set.csv": "1,2\n",
}


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosted")
    owner = Owned(folder / "shop", FILES)
    write_files(owner.path, UNTRACKED)
    write_files(folder / "home", {".config/git/ignore": ".idea/\n"})
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    environment = {"PATH": path, "PYTHONPATH": str(owner.path)}  # the host imports from the project
    with Host(owner.path, folder / "home", yaml=YAML, env=environment) as host:
        host.owner = owner
        yield host


@pytest.fixture
def owner(host, monkeypatch):
    monkeypatch.setenv("HOME", str(host.home))
    return host.owner


def join(host, owner, name):
    """A new coder's way to run a line, which must exit with `code`."""
    keys = address.generate()
    owner.co("trust", "add", keys["address"], "--name", name, "--role", "coder")
    remote = host.connect(keys=keys)

    def run(line, code=0):
        result = remote.call("bash", command=line)
        assert result.exit_code == code, result
        return result.text

    return run


def checkpoints(owner, name):
    return json.loads(owner.draft("log", name, "--json").out)


def test_two_coders_fix_bugs_and_delete_everything_and_the_owner_applies_both(host, owner, tmp_path):
    before = contents(owner.path, skip=(".co",))

    async def work(name, old, new):
        (laptop := tmp_path / name).mkdir()
        token = owner.co("trust", "invite", "--name", name, "--role", "coder").out.strip()
        assert co("join", token, "--name", "box", "--new-key", home=laptop).returncode == 0
        wait_for(lambda: name in owner.listed(), "the copy that starts when a caller joins")
        async with Client(StdioServerParameters(command=CO, args=["mcp", "box"], env={"HOME": str(laptop)})) as client:

            async def use(tool, *, fails=False, **arguments):
                result = await client.call_tool(tool, arguments)
                assert result.is_error == fails, result.content[0].text
                return result.content[0].text

            await use("bash", command="git switch -qc fix && python test_shop.py", fails=True)
            await use("edit", path="shop.py", old=old, new=new)
            await use("bash", command=f"git commit -qam Fix && git switch -q main && touch {name} && git add {name}")
            await use("bash", command="git commit -qm Sign && git switch -q fix && git rebase -q main")
            known = len(checkpoints(owner, name))
            assert "passed" in await use("bash", command="python test_shop.py && echo done > last")
            while (newest := checkpoints(owner, name)[0])["changed"] != 3:
                await asyncio.sleep(0.2)
            assert known < len(checkpoints(owner, name))
            assert await use("bash", command="rm -rf ./* .[!.]* 2> /dev/null; ls -A") == "data\n"
            assert contents(owner.path, skip=(".co",)) == before
            await use("bash", command=f"co draft restore {newest['id']}")
            assert (await use("bash", command="git log --format=%s")).split() == ["Fix", "Sign", "Start"]
            assert new in await use("read", path="shop.py")

    async def both():
        await asyncio.gather(work("ann", "a - b", "a + b"), work("bob", "shpo", "shop"))

    asyncio.run(both())
    owner.sh("sed -i 's/top 1$/the owner was here/' shop.py")
    owner.draft("apply", "ann")
    assert b"paged:\x1b[32m+NAME = 'shop'" in on_a_terminal(host.home, "--on", host.address, "draft", "diff", "bob")
    assert host.co("--on", host.address, "draft", "apply", "bob").returncode == 0
    expected = (
        FILES["shop.py"].replace("a - b", "a + b").replace("shpo", "shop").replace("top 1\n", "the owner was here\n")
    )
    assert owner.sh("cat shop.py ann bob last") == expected + "done\n"


def test_git_and_builds_work_and_nothing_of_the_owners_changes(host, owner):
    run, before = join(host, owner, "builder"), contents(owner.path, skip=(".co",))
    assert run("pwd; mkdir .idea; touch .idea/x; git status --short --ignored .idea") == f"{owner.path}\n!! .idea/\n"
    assert run("cat data/set.csv; ! touch data/set.csv 2> /dev/null && ! grep -rs CANARY .") == "1,2\n"
    run("echo x >> shop.py && git stash -q && git stash pop -q && git restore shop.py && git mv shop.py a.py")
    run("git commit -qm Move && git worktree add -q /tmp/tree -b side && git -C /tmp/tree commit -q --allow-empty -m x")
    run("for n in $(seq 20); do git clone -q . build/sub && rm -rf build || exit; done")
    socket = "python -c \"import socket; socket.socket(socket.AF_UNIX).bind('app.sock')\""
    assert (
        run(f"echo A=1 | tee .env > node_modules/pkg/.env; {socket}; cat .env; rm -r app.sock node_modules") == "A=1\n"
    )
    run("mkdir -p .husky/_; echo x | tee .husky/_/pre-commit .venv/a.pth")
    assert not {".husky/_/pre-commit", ".venv/a.pth", ".env"} & owner.changed("builder")
    run("git clean -qfdx -e data; rm -rf ./*.py")
    assert contents(owner.path, skip=(".co",)) == before


def test_a_callers_own_commands_and_a_checkpoint_of_background_work(host, owner):
    run = join(host, owner, "worker")
    run("(sleep 2; echo late > late.txt) > /dev/null 2>&1 &")
    wait_for(lambda: checkpoints(owner, "worker")[0]["changed"] == 1, "a checkpoint")
    assert "+late" in run("co draft diff") and "quiet" in run("co draft log")
    for line in ("co draft apply worker", "co draft discard --force worker", "co draft list"):
        run(line, code=126)
    assert not (owner.path / "late.txt").exists()

    owner.sh("echo new > later.txt")
    run("co draft update")
    assert run("cat later.txt") == "new\n"
    host.write_yaml(f"{YAML}secrets: [later.txt]\n")
    run("test -e later.txt", code=1)
    assert host.co("--on", host.address, "draft", "discard", "worker").returncode == 1
    assert host.co("--on", host.address, "draft", "discard", "worker", "--force").returncode == 0
    run("test -e notes.md && ! test -e late.txt && echo kept > kept.txt")

    keys = address.generate()
    owner.co("trust", "replace", "worker", keys["address"])
    host.stop()
    assert host.start().connect(keys=keys).call("bash", command="cat kept.txt").text == "kept\n"
