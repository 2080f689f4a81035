"""What `co --help`, `co --version` and `co status` print, both here and when a remote caller asks."""

from collections.abc import Mapping

from connectonion import __version__
from connectonion.core.text import printable

# The verbs by job, each with its module in `cli.commands` and what it does.
_VERB_GROUPS = {
    "Run things on a host": {
        "call": ("call", "Run a command or a tool on a remote host, or on a group of them"),
        "job": ("job", "List, attach to and kill the jobs that run on without you"),
        "shell": ("shell", "Open bash on a remote host, under a terminal"),
        "cp": ("cp", "Copy files to or from a remote host, or to a group"),
        "forward": ("forward", "Reach a remote host's ports from here, or this machine's from there"),
        "rsh": ("rsh", "Stand in for ssh, for rsync and git"),
        "ssh-config": ("ssh_config", "Let ssh, scp, Ansible and the like reach your remotes"),
        "ask": ("ask", "Hand a task to a remote host's LLM"),
        "tools": ("tools", "List what you may run on a remote host"),
        "mcp": ("mcp", "Offer a remote host's tools to an MCP client"),
    },
    "Reach hosts": {
        "join": ("remotes", "Link this machine to a host, with a token from `co trust invite`"),
        "remote": ("remotes", "Name remote hosts and put them in groups"),
        "key": ("remotes", "Make a key for CO_KEY"),
        "doctor": ("doctor", "Find out why a host cannot be reached"),
    },
    "Serve a project": {
        "init": ("host", "Make a project here: a key and a host.yaml"),
        "host": ("host", "Serve this project"),
        "status": ("host", "Show the address, and whether the host runs"),
        "log": ("log", "Show who ran what"),
        "draft": ("draft", "Review and apply what a coder did in its copy of the project"),
    },
    "Decide who gets in, and what runs": {
        "trust": ("trust", "Manage callers and invites"),
        "check": ("check", "Say whether the whitelist would allow a command"),
        "allow": ("allow", "Add a pattern to the whitelist"),
        "deny": ("allow", "Refuse a pattern"),
        "policy": ("policy", "Replace the whitelist, roles and scope with a file's"),
    },
    "Answer requests": {
        "approvals": ("approvals", "List the requests that wait for the owner"),
        "approve": ("approve", "Let a waiting request run"),
        "reject": ("approvals", "Refuse a waiting request"),
        "grants": ("approvals", "List and revoke what was granted interactively"),
    },
    "Other": {
        "browser": ("browser", "Drive a persistent browser"),
        "relay": ("relay", "Run a relay for hosts behind NAT"),
        "completion": ("completion", "Print a shell completion script"),
    },
}
VERBS = {verb: details for verbs in _VERB_GROUPS.values() for verb, details in verbs.items()}
CHANGING_VERBS = ("allow", "deny", "grants", "approve", "trust", "policy")  # they can change trust or policy
ADMIN_VERBS = ("status", "check", "log", "approvals", "reject", "draft", *CHANGING_VERBS)  # those that `co --on` runs
VERSION = f"co {__version__} (connectonion-exec)\n"


def overview() -> str:
    verbs = ""
    for job, members in _VERB_GROUPS.items():
        verbs += f"{job}:\n" + "".join(f"  {verb:<11} {about}\n" for verb, (_, about) in members.items()) + "\n"
    return (
        f"usage: co [--on HOST] COMMAND [ARGS...]\n\nRun tools on other machines, behind a whitelist.\n\n{verbs}"
        "example:\n  co host                    # on one machine\n  co call ADDRESS uname -a   # on another\n\n"
        "`co COMMAND --help` says more, and `co --on --help` how to administer a host from afar.\n"
    )


def render_status(status: Mapping[str, object], *, as_json: bool) -> str:
    if as_json:
        import json

        return json.dumps(status) + "\n"
    shown = {name: value for name, value in status.items() if value is not None and name != "running"}
    if "running" in status:
        shown["host"] = "running" if status["running"] else "not running (start it with: co host)"
    if isinstance(enforced := shown.pop("sandbox_limits", None), list) and enforced:
        shown["limits"] = f"enforced: {', '.join(enforced)}"
    if problem := shown.pop("sandbox_problem", None):
        shown["limits"] = f"no sandbox limit is enforced, and sandboxed entries are refused: {problem}"
    if isinstance(kept := shown.pop("kept", None), list) and kept:
        shown["kept"] = "; ".join(f"{each['name'] or each['address']}: {', '.join(each['parts'])}" for each in kept)
    return "".join(f"{name:<8} {printable(str(value))}\n" for name, value in shown.items())


def only_as_a_call(words: str) -> str:
    """What to tell a caller who typed, in a shell, a command that only its host can run."""
    return f"the host runs this, and not a shell. Send it alone, with no redirect: co call HOST co {words}"
