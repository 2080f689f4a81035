"""`co ssh-config`: print the block that lets ssh's tools reach each remote, and be the ProxyCommand that it names."""

import os
import signal
import sys
from importlib.util import find_spec

from connectonion.cli import reach
from connectonion.cli.common import Parser, warn
from connectonion.client.discovery import Destination
from connectonion.core.errors import UserError, missing_extra
from connectonion.state import remotes


def ssh_config_parser() -> Parser:
    parser = Parser(
        "co ssh-config",
        "Print a block for ~/.ssh/config, in which each saved remote is NAME.co. ssh, scp, sftp, Ansible and the like\n"
        "then reach it with no sshd there, and its whitelist and log still apply.",
        "co ssh-config >> ~/.ssh/config\nssh box.co uptime",
    )
    parser.add_argument("--proxy", metavar="NAME", help="what the block has ssh run: speak SSH on stdin and stdout")
    return parser


def run_ssh_config(argv: list[str]) -> int:
    args = ssh_config_parser().parse_args(argv)
    if find_spec("asyncssh") is None:
        raise missing_extra("ssh", "co ssh-config")
    if args.proxy is not None:
        return _be_proxy(args.proxy)
    from connectonion.ssh import config

    if not (saved := remotes.saved()):
        raise UserError("no remote is saved. Add one with `co join TOKEN` or `co remote add NAME ADDRESS`.")
    real = config.real_domains(saved)
    warn(
        f"{each.name} is left out, since {config.host_name(each)} is a real server in your known_hosts. "
        f"Give it another name with: co remote add NAME {each.address}"
        for each in real
    )
    sys.stdout.write(config.block([each for each in saved if each not in real], _own_command()))
    return 0


def _own_command() -> list[str]:
    """How ssh should start this installation. `co` is best where there is one: its workers keep AsyncSSH loaded."""
    program = os.path.join(os.path.dirname(os.path.realpath(sys.argv[0])), "co")
    return [program] if os.path.isfile(program) else [sys.executable, "-P", "-m", "connectonion"]


def _be_proxy(name: str) -> int:
    # Leave these signals to ssh, which gets them too and may run on after them. If it ends, so does our stdin.
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_IGN)
    connector = reach.dialler.for_destination(Destination(name))
    connector.driver()  # dials while AsyncSSH loads

    import asyncio

    from connectonion.ssh.proxy import serve
    from connectonion.ssh.stdio import require_pipes

    require_pipes()
    asyncio.run(serve(connector))
    return 0
