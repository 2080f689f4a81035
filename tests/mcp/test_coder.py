"""The whole story for a coding agent: invited as a `coder`, it mends a project through the official MCP client."""

import asyncio
import json
import os
import subprocess
import sys

from mcp import Client, StdioServerParameters
from support.hosts import CO, co

FILES = {
    "shop/__init__.py": "",
    "shop/prices.py": "import os\n\n\ndef total(prices, discount):\n    return sum(prices) * (1 + discount)\n",
    "tests/test_prices.py": "from shop.prices import total\n\n\ndef test_it():\n    assert total([100], 0.5) == 50\n",
    ".gitignore": ".env\n__pycache__/\n",
    ".env": "TOKEN=CANARY-project\n",
    "deploy/.env": "TOKEN=CANARY-deeper\n",
}


def make_project(project, home):
    for name, text in FILES.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
    (home / ".ssh").mkdir()
    (home / ".ssh/id_ed25519").write_text("CANARY-key\n")
    (home / "diary.txt").write_text("CANARY-diary\n")
    co("init", cwd=project)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *words], cwd=project, check=True)


def test_a_coder_finds_and_fixes_a_planted_bug(start_host, tmp_path, private_home):
    project, laptop = tmp_path / "shop", tmp_path / "laptop"
    laptop.mkdir()
    make_project(project, private_home)
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"  # pytest and ruff
    host = start_host(project=project, env={"PATH": path, "HOST_TOKEN": "CANARY-environment"})
    invite = host.co("trust", "invite", "--name", "agent", "--role", "coder", "--expires", "8h")
    joined = co("join", invite.out.split()[-1], "--name", "box", "--new-key", home=laptop)
    assert joined.returncode == 0, joined.err
    seen = []

    async def work(client):
        async def use(tool, *, fails=False, **arguments):
            result = await client.call_tool(tool, arguments)
            seen.append(text := result.content[0].text)
            assert result.is_error == fails, text
            return text

        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert all(tool.annotations for tool in tools.values()) and not tools["bash"].annotations.open_world_hint
        assert f"write {project}" in tools["bash"].description and "role is coder" in tools["bash"].description

        assert "assert 150.0 == 50" in await use("bash", command="python -m pytest -q 2>&1", fails=True)
        assert (await use("glob", pattern="**/prices.py")).startswith("shop/prices.py\n[stderr]\nskipped ")
        assert "shop/prices.py:4:def total" in await use("grep", pattern=r"def total\(", glob="*.py", context=1)
        assert (
            await use("read", path="shop/prices.py", offset=5, limit=1) == "    return sum(prices) * (1 + discount)\n"
        )
        await use("edit", path="shop/prices.py", old="1 + discount", new="1 - discount")
        test = "from shop.prices import total\n\n\ndef test_empty():\n    assert total([], 0.5) == 0\n"
        await use("write", path="tests/test_empty.py", content=test)
        job = (await use("bash", command="python -m pytest -q", background=True)).strip()
        assert "2 passed" in await use("job_output", id=job, wait=60)
        assert "F401" in await use("bash", command="ruff check --select F .", fails=True)
        await use("bash", command="ruff check --select F --fix . && for f in shop/*.py; do wc -l $f; done")
        diff = await use("bash", command="git status --short && git diff")
        assert "?? tests/test_empty.py" in diff and "-import os" in diff and "+    return sum(prices) * (1 - " in diff
        assert not host.co("log", "--json", "--blocked").out

        await use("search", query="TOKEN=")
        await use("bash", command=f"grep -r TOKEN= .; cat .env {private_home}/{{diary.txt,.ssh/*}}; env")
        for secret in (".env", "deploy/.env", f"{private_home}/diary.txt"):
            await use("read", path=secret, fails=True)

        [agent] = [caller for caller in json.loads(host.co("trust", "list", "--json").out) if caller["name"] == "agent"]
        host.co("trust", "add", agent["address"], "--role", "reader")
        assert all(
            tool.annotations.read_only_hint or tool.name == "job_kill" for tool in (await client.list_tools()).tools
        )

    async def scenario():
        async with Client(StdioServerParameters(command=CO, args=["mcp", "box"], env={"HOME": str(laptop)})) as client:
            await work(client)

    asyncio.run(scenario())
    assert "CANARY" not in "".join(seen)
    assert "1 + discount" in (project / "shop/prices.py").read_text()
    assert host.co("draft", "apply", "agent").returncode == 0
    assert "1 - discount" in (project / "shop/prices.py").read_text()
