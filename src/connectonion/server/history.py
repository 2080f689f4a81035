"""Conversations in SQLite. Each belongs to the caller who began it: the caller is part of its key."""

import json
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from connectonion.agent.chat import Chat
from connectonion.core import store
from connectonion.core.errors import UserError

_VERSION = 1
_KEPT_PER_CALLER = 200
_KEPT_SECONDS = 30 * 86400
_SCHEMA = f"""
    CREATE TABLE IF NOT EXISTS conversations (
        id TEXT NOT NULL, caller TEXT NOT NULL, updated REAL NOT NULL, state TEXT NOT NULL, PRIMARY KEY (id, caller)
    );
    CREATE INDEX IF NOT EXISTS by_caller ON conversations (caller, updated);
    CREATE INDEX IF NOT EXISTS by_age ON conversations (updated);
    PRAGMA user_version = {_VERSION};
"""


def callers_of(path: str, session_id: str) -> list[str]:
    """Asked on the host's loop, so it reads only the key, and gives up at once on a database that is busy."""
    try:
        with _opened(path, busy_seconds=0.02) as database:
            return [row[0] for row in database.execute("SELECT caller FROM conversations WHERE id = ?", [session_id])]
    except UserError:
        return []  # a turn will meet the same fault, and can say so


def load(path: str, caller: str, session_id: str) -> Chat:
    with _opened(path) as database:
        query = "SELECT state FROM conversations WHERE id = ? AND caller = ?"
        row = database.execute(query, [session_id, caller]).fetchone()
        return Chat(session_id, caller, **json.loads(row[0])) if row else Chat(session_id, caller)


def save(path: str, chat: Chat) -> None:
    state = json.dumps({"messages": chat.messages, "turn": chat.turn, "approved": sorted(chat.approved)}, default=str)
    with _opened(path) as database, database:
        now = time.time()
        database.execute("REPLACE INTO conversations VALUES (?, ?, ?, ?)", [chat.id, chat.caller, now, state])
        database.execute("DELETE FROM conversations WHERE updated < ?", [now - _KEPT_SECONDS])
        database.execute(
            "DELETE FROM conversations WHERE rowid IN"
            " (SELECT rowid FROM conversations WHERE caller = ? ORDER BY updated DESC LIMIT -1 OFFSET ?)",
            [chat.caller, _KEPT_PER_CALLER],
        )


@contextmanager
def _opened(path: str, busy_seconds: float = 10) -> Iterator[sqlite3.Connection]:
    try:
        if not os.path.exists(path):
            store.write_atomic(path, b"", replace=False)  # SQLite would let other users read it
        with closing(sqlite3.connect(path, timeout=busy_seconds)) as database:
            [version] = database.execute("PRAGMA user_version").fetchone()
            if version > _VERSION:
                raise UserError(f"{path} has format {version}, from a newer release. Upgrade connectonion-exec.")
            if not version:
                database.executescript(_SCHEMA)
            yield database
    except (sqlite3.Error, ValueError, TypeError) as error:
        raise UserError(f"cannot use {path} ({error}). If it is damaged, move it away to start afresh.") from None
