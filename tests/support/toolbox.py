"""A host with Python tools of every kind."""

SCRIPT = '''
import asyncio, dataclasses, sys, time
from typing import Literal
from connectonion import Agent, host
from connectonion.useful_tools import ask_user, bash

made = 0

def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b

def same(value):
    return value

def greet(name: str, mood: Literal["glad", "grim"] = "glad") -> str:
    return f"{mood} {name}"

def nap(seconds: float) -> str:
    time.sleep(seconds)
    return "awake"

async def doze(seconds: float) -> str:
    await asyncio.sleep(seconds)
    return "awake"

def fail(how: str = "raise"):
    if how == "exit":
        sys.exit(3)
    raise {"raise": ValueError, "stop": StopIteration, "timeout": TimeoutError}[how]("planned failure")

def picture() -> str:
    return "data:image/png;base64,iVBORw0KGgo="

def clash(tool: str, timeout: int) -> str:
    return f"{tool} {timeout}"

def factories() -> int:
    return made

def whose(agent) -> str:
    return agent.name

def search(query: str) -> str:
    return "replaced"

def unlisted() -> str:
    return "ran"

@dataclasses.dataclass
class Point:
    x: int

class Counter:
    count = 0

    def bump(self) -> int:
        self.count += 1
        return self.count

    def point(self) -> Point:
        return Point(1)

    @property
    def broken(self):
        raise AssertionError("a property is not a tool")

def make():
    global made
    made += 1
    tools = [add, same, greet, nap, doze, fail, picture, clash, factories, whose, search, unlisted, Counter(), bash]
    return Agent("box", tools=[*tools, ask_user])

host(make, port=PORT, bind="127.0.0.1")
'''
_LISTED = "add same greet nap doze fail picture clash factories whose bump point absent"
YAML = "permissions:\n" + "".join(f'  "{name}": true\n' for name in [*_LISTED.split(), "Bash(sh *)", "Bash(sleep *)"])
