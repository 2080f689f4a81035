"""Our own host behind a relay, with tools that show what really ran."""

from support.hosts import Host

_YAML = """
permissions:
  "Bash(sh *)": true
  add: true
  mark: true
  measure: true
  blob: true
"""

_SCRIPT = """
import time
from connectonion import Agent, host

def add(a: int, b: int) -> int:
    return a + b

def mark(label: str, seconds: float = 0) -> str:
    with open("marks", "a") as marks:
        print(label, file=marks)
    time.sleep(seconds)
    return label

def measure(text: str) -> int:
    return len(text)

def blob(size: int) -> str:
    return "data:image/png;base64," + "A" * size

host(Agent("box", tools=[add, mark, measure, blob]), port=PORT, bind="127.0.0.1", **{options!r})
"""


class RelayedHost(Host):
    """It has a home of its own, so that a test's client cannot find it among this user's running hosts."""

    def __init__(self, folder, relay_url, **options):
        script = _SCRIPT.format(options={"relay_url": relay_url, "relay_only": True} | options)
        super().__init__(folder / "project", folder / "home", yaml=_YAML, script=script)
        (self.project / "marks").touch()

    def marks(self, prefix=""):
        """The label of each `mark` call that has run."""
        return [label for label in (self.project / "marks").read_text().split() if label.startswith(prefix)]
