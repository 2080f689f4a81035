"""What `co --help` and `co --version` print, both here and when a remote caller asks."""

from connectonion import __version__

# Each verb is `main(argv) -> int` in the module of its name in `cli`.
VERBS = {
    "call": "Run a command or a tool on a remote host, or on a group of them",
    "ask": "Hand a task to a remote host's LLM",
    "tools": "List what you may run on a remote host",
    "join": "Link this machine to a host, with a token from `co trust invite`",
    "remote": "Name remote hosts and put them in groups",
    "doctor": "Find out why a host cannot be reached",
    "mcp": "Offer a remote host's tools to an MCP client",
    "init": "Make a project here: a key and a host.yaml",
    "host": "Serve this project",
    "status": "Show the address, and whether the host runs",
    "check": "Say whether the whitelist would allow a command",
    "allow": "Add a pattern to the whitelist",
    "deny": "Refuse a pattern",
    "grants": "List and revoke what was granted interactively",
    "approvals": "List the requests that wait for the owner",
    "approve": "Let a waiting request run",
    "reject": "Refuse a waiting request",
    "log": "Show who ran what",
    "trust": "Manage callers and invites",
    "relay": "Run a relay for hosts behind NAT",
    "browser": "Drive a persistent browser",
    "completion": "Print a shell completion script",
}
VERSION = f"co {__version__} (connectonion-exec)\n"


def overview() -> str:
    verbs = "".join(f"  {verb:<11} {job}\n" for verb, job in VERBS.items())
    return (
        f"usage: co COMMAND [ARGS...]\n\nRun tools on other machines, behind a whitelist.\n\n{verbs}\n"
        "example:\n  co host                    # on one machine\n  co call ADDRESS uname -a   # on another\n\n"
        "`co COMMAND --help` says more.\n"
    )
