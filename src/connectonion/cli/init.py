"""`co init`: make a project."""

import os

from connectonion import address
from connectonion.cli.common import Parser, note
from connectonion.config.template import init_project
from connectonion.display import printable
from connectonion.errors import UserError


def parser() -> Parser:
    parser = Parser("co init", "Make .co/ here: a key and a commented host.yaml. Never overwrites.", "co init\nco host")
    parser.add_argument("folder", nargs="?", default=".", help="the project's folder (default: this one)")
    return parser


def main(argv: list[str]) -> int:
    folder = os.path.realpath(parser().parse_args(argv).folder)
    co_dir = os.path.join(folder, ".co")
    if not os.path.isdir(folder):
        raise UserError(f"{printable(folder)} is not a folder. Make it first.")
    made = init_project(folder)
    keys = address.load_or_create(co_dir)
    path = printable(os.path.join(co_dir, "host.yaml"))
    note(f"Made {path}. Serve it with: co host" if made else f"Kept {path} as it is.")
    print(keys["address"])
    return 0
