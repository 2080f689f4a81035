"""`python -m connectonion` is `co`."""

from connectonion.cli.main import run

raise SystemExit(run())
