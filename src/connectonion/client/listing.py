"""Ask a host what this caller may run."""

import json
import os
from typing import Any

from connectonion.client import waiting
from connectonion.client.connector import Connector
from connectonion.core.errors import UserError
from connectonion.core.result import ExecResult, exit_status
from connectonion.protocol.frames import Exec


def list_tools(connector: Connector, timeout: float = 30) -> dict[str, Any]:
    """`tools` (each with `name`, `description` and a JSON Schema in `parameters`) and `patterns`. Blocks."""
    [result] = waiting.events(connector, Exec(os.urandom(8).hex(), "", {}, timeout), None, streamed=False)
    assert isinstance(result, ExecResult)
    if not result.ok:
        raise UserError(str(result.error), exit_status(result))
    try:
        listing = json.loads(result.stdout)
        return {"tools": list(listing["tools"]), "patterns": list(listing["patterns"])}
    except (ValueError, TypeError, KeyError):
        raise UserError("the host's list of tools is malformed") from None
