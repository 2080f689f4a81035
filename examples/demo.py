"""Start a host in a temporary project, call it from the shell and from Python, and clean up."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from connectonion import connect

CO = [sys.executable, "-m", "connectonion"]


def co(*words: str, expect: int = 0) -> None:
    print(f"\n$ co {shlex.join(words)}", flush=True)
    code = subprocess.run([*CO, *words], stderr=subprocess.STDOUT, check=False).returncode
    if code != expect:
        raise SystemExit(f"expected exit code {expect}, not {code}")


def wait_for_host(host: subprocess.Popen[bytes]) -> str:
    while host.poll() is None:
        status = json.loads(subprocess.check_output([*CO, "status", "--json"]))
        if status["running"]:
            return str(status["address"])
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


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder, "box")
        project.mkdir()
        (project / "fruit.txt").write_text("pear\napple\npear\n")
        os.environ["HOME"] = folder  # your own ~/.co is left alone
        os.environ.pop("CO_RELAY", None)
        os.chdir(project)
        co("init")
        print("\n$ co host --port 0 --bind 127.0.0.1 &", flush=True)
        with subprocess.Popen([*CO, "host", "--port", "0", "--bind", "127.0.0.1"], stderr=subprocess.STDOUT) as host:
            try:
                tour(wait_for_host(host))
            finally:
                host.terminate()


if __name__ == "__main__":
    main()
