"""A small project with a gate in front of it, for tests of the gate's decisions."""

import json

from connectonion.core.calls import Call, Caller
from connectonion.gate.check import check
from connectonion.gate.live import Gate
from connectonion.gate.permit import Refusal
from connectonion.trust.store import TrustStore
from connectonion.view.probe import probe

ALICE = Caller("0x" + "a" * 64, name="alice")
BOB = Caller("0x" + "b" * 64, name="bob")
ADMIN = Caller("0x" + "e" * 64, "admin", "erin")
PAYER = Caller("0x" + "c" * 64, "paid")
FILES = {".env": "TOKEN=1", "notes.txt": "", "-o.txt": "", "src/app.py": "", "docs/a.txt": "", "docs/b.txt": ""}


def with_role(role):
    return Caller("0x" + "d" * 64, role, "dana")


class Project:
    def __init__(self, root):
        self.root = root.resolve()
        self.yaml = self.root / ".co/host.yaml"
        for name, text in {**FILES, ".co/host.yaml": ""}.items():
            (self.root / name).parent.mkdir(exist_ok=True)
            (self.root / name).write_text(text)
        (self.root / "env-link").symlink_to(".env")
        self.restart()

    def restart(self, own_tools=()):
        self.gate = Gate(str(self.root), lambda: probe("/"), own_tools)

    def admit(self, caller):
        with TrustStore.edit(str(self.root)) as trust:
            trust.put(caller.address, "trusted", "owner", name=caller.name, named_role=caller.role)

    def configure(self, permissions=None, **settings):
        self.yaml.write_text(json.dumps({**settings, "permissions": permissions}))

    def check(self, command, caller=ALICE, *, approved=False, **args):
        return check(Call("bash", {"command": command, **args}, caller), self.gate.policy(), approved=approved)

    def allows(self, command, caller=ALICE, **options):
        return not isinstance(self.check(command, caller, **options), Refusal)

    def allows_tool(self, name, caller=ALICE, via="call", **args):
        return not isinstance(check(Call(name, args, caller, via=via), self.gate.policy()), Refusal)

    def launch(self, command, caller=ALICE, **options):
        permit = self.check(command, caller, **options)
        return permit.launch(permit.line.steps[-1].pipeline[-1], permit.cwd)
