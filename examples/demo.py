"""Start a host in a temporary project, call it as its owner and as a sandboxed agent, apply the agent's work,
and clean up."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from connectonion import connect

CO = [sys.executable, "-P", "-m", "connectonion"]  # without -P the host would import from the project, and lock it
FILES = {
    "fruit.txt": "pear\napple\npear\n",
    "total.py": 'def total(prices):\n    """\n    >>> total([1, 2])\n    3\n    """\n    return max(prices)\n',
    ".env": "API_KEY=made-up-for-the-demo\n",
}


def co(*words: str, expect: int = 0) -> None:
    print(f"\n$ co {shlex.join(words)}", flush=True)
    code = subprocess.run([*CO, *words], stderr=subprocess.STDOUT, check=False).returncode
    if code != expect:
        raise SystemExit(f"expected exit code {expect}, not {code}")


def wait_for_host(host: subprocess.Popen[bytes]) -> dict[str, str]:
    while host.poll() is None:
        status = json.loads(subprocess.check_output([*CO, "status", "--json"]))
        if status["running"]:
            return dict(status)
        time.sleep(0.1)
    raise SystemExit("the host did not start")


def tour(address: str) -> None:
    co("remote", "add", "box", address)
    co("call", "box", "uname", "-sm")
    co("call", "box", "sort fruit.txt | uniq -c")
    co("call", "box", "rm", "fruit.txt", expect=126)
    co("allow", "Bash(rm fruit.txt)")
    co("call", "box", "rm", "fruit.txt")
    co("log")
    with connect("box") as remote:
        remote.call("bash", command="uname")
        started = time.perf_counter()
        result = remote.call("bash", command="uname")
        milliseconds = (time.perf_counter() - started) * 1000
    print(f'\n>>> connect("box").call("bash", command="uname")  # {milliseconds:.1f} ms, warm\n{result}')


def sandboxed_agent() -> None:
    print("\n# An agent joins with the role coder: a real bash, in its own copy of the project.")
    invite = ["trust", "invite", "--name", "agent", "--role", "coder"]
    print(f"\n$ co {shlex.join(invite)}")
    token = subprocess.check_output([*CO, *invite], stderr=subprocess.DEVNULL, text=True)
    co("join", token.strip(), "--name", "work", "--new-key")
    co("call", "work", "python3 -m doctest total.py", expect=1)
    co("call", "work", "sed -i s/max/sum/ total.py && python3 -m doctest total.py && echo the test passes")
    co("call", "work", "cat .env", expect=1)
    co("log", "--caller", "agent")
    print("\n# Your own total.py still has the bug. Review the agent's change, and apply it.")
    co("call", "box", "tail -n 1 total.py")
    co("draft", "diff", "agent")
    co("draft", "apply", "agent")
    co("call", "box", "tail -n 1 total.py")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder, "box")
        project.mkdir()
        for name, text in FILES.items():
            (project / name).write_text(text)
        os.environ["HOME"] = folder  # your own ~/.co is left alone
        os.environ["PAGER"] = "cat"
        for name in ("CO_RELAY", "CO_KEY"):
            os.environ.pop(name, None)
        os.chdir(project)
        co("init")
        print("\n$ co host --port 0 --bind 127.0.0.1 &", flush=True)
        with subprocess.Popen([*CO, "host", "--port", "0", "--bind", "127.0.0.1"], stderr=subprocess.STDOUT) as host:
            try:
                status = wait_for_host(host)
                tour(status["address"])
                if status["sandbox_problem"]:
                    print(f"\nThe rest of the demo needs the sandbox: {status['sandbox_problem']}")
                else:
                    sandboxed_agent()
            finally:
                host.terminate()


if __name__ == "__main__":
    main()
