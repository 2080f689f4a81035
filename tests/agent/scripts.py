"""The host that these tests share, and ways to stand in front of it."""

import os
import pty
import secrets
import subprocess

from connectonion import address
from connectonion.trust import manage

YAML = 'model: scripted\npermissions:\n  add: true\n  "Bash(sleep *)": true\n'
SCRIPT = """
from connectonion import Agent, before_each_tool, host

def add(a: int, b: int) -> int:
    "Add two numbers."
    return a + b

def deploy(target: str) -> str:
    return f"deployed {target}"

@before_each_tool
def note(agent):
    with open("hooks.log", "a") as log:
        print(agent.current_session["pending_tool"]["arguments"], file=log)

host(lambda: Agent("box", tools=[add, deploy], plugins=[[note]]), port=PORT, bind="127.0.0.1", allow_unsealed=True)
"""


def unique_name():
    return f"made-{secrets.token_hex(4)}"


def admit(host, role="trusted", keys=None):
    keys = keys or address.generate()
    manage.add(str(host.project), keys["address"], [], name=None, approver=role == "approver")
    return keys


def on_a_terminal(command, typed, *, home, cwd=None):
    ours, theirs = pty.openpty()
    try:
        os.write(ours, typed.encode())
        options = {"cwd": cwd or home, "env": {**os.environ, "HOME": str(home)}, "timeout": 60}
        return subprocess.run(command, stdin=theirs, capture_output=True, text=True, **options)
    finally:
        os.close(ours)
        os.close(theirs)
