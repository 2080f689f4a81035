"""Make the log's records, each within its caller's budget."""

import itertools
import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from connectonion.audit import room
from connectonion.audit.arguments import ARGUMENT_CHARS, bounded, is_plain_command, masked, without_contents
from connectonion.audit.budgets import CallBudget, RefusalBudget, SourceBudget
from connectonion.audit.files import LogFiles
from connectonion.audit.layout import VERSION, current_path
from connectonion.config.settings import Settings
from connectonion.core.calls import Call, Caller
from connectonion.core.errors import UserError
from connectonion.core.masking import MASK, mask
from connectonion.core.text import utc_time_ms

DISK_FULL = "the host's disk is full"

_LABEL_CHARS = 1024
_STRANGERS = ""  # new keys are free, so all who have no record share one budget

# Both escape all but printable ASCII, so no text can end its line or reach a terminal as a control character.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_string = json.encoder.encode_basestring_ascii


class LogLimit(UserError):
    """A guest has used up its share of the log, so its call must not run."""


class AuditLog:
    """A project's log, which any thread may write to. A full disk refuses only the records of guests' calls."""

    def __init__(self, project: str, *, file_bytes: float = 32 << 20, archives: int = 9) -> None:
        self.settings = Settings()  # a host keeps this up to date
        self._path = current_path(project)
        self.spare = room.Spare(os.path.dirname(self._path))
        self._run = os.urandom(4).hex()  # lets a reader see that the calls of an earlier host will never end
        self._numbers = itertools.count(1)
        self._refusals: defaultdict[str, RefusalBudget] = defaultdict(RefusalBudget)
        self._calls: defaultdict[str, CallBudget] = defaultdict(CallBudget)
        self._sources = SourceBudget()
        try:
            self._files = LogFiles(project, file_bytes, archives, partial(self._event, "log_replaced", "", {}))
        except OSError as error:
            raise self._unwritable(error) from None

    def decision(self, call: Call, *, allowed: bool, entry: str | None = None, reason: str | None = None) -> str:
        """Record a verdict and return its id. If this raises `UserError`, the call must not run."""
        call_id, caller = f"{self._run}-{next(self._numbers)}", call.caller
        if not allowed:
            self._refusal(caller, partial(self._decision, call_id, call, "blocked", entry, reason))
            return call_id
        line = self._decision(call_id, call, "allowed", entry, reason, ARGUMENT_CHARS)
        if caller.may_administer:
            self._append(line, is_urgent=True, by_admin=True)
            return call_id
        budget = self._calls[_budget_key(caller)]
        if not budget.has_room(line, limit := self.settings.limits.log_bytes_per_day):
            raise LogLimit(
                f"your calls have used up their share of the audit log (log_bytes_per_day, {limit} bytes, of which "
                "long calls get half). This one did not run. The share comes back steadily, or the owner can raise it."
            )
        self._append(line, is_urgent=False)
        budget.charge(line)
        return call_id

    def outcome(
        self, id: str, *, exit_code: int | None, error_kind: str | None, duration_ms: int, ended_by: str | None = None
    ) -> None:
        """Record how a call ended. Never raises: the call has run, and the next decision will report the fault."""
        # Formatted by hand, because no field is a caller's text and the encoder would cost more than the write.
        code, kind = "null" if exit_code is None else exit_code, f'"{error_kind}"' if error_kind else "null"
        fields = f'"id":"{id}","exit_code":{code},"error_kind":{kind},"duration_ms":{duration_ms}'
        if ended_by:
            fields += f',"ended_by":"{ended_by}"'
        try:
            self._append(f'{{"version":{VERSION},"kind":"outcome",{fields}}}', is_urgent=True)
        except UserError:
            return

    def event(self, kind: str, caller: Caller | str, /, **fields: object) -> None:
        """Record something other than a call, such as an onboarding. Never raises."""
        with suppress(UserError):
            self._append(self._event(kind, caller, fields), is_urgent=True)

    def attempt(self, kind: str, caller: Caller, /, **fields: object) -> None:
        """As `event`, for what a caller can repeat at will, such as a request for approval. It counts as a refusal."""
        with suppress(UserError):
            self._refusal(caller, partial(self._event, kind, caller, fields))

    def refused_connection(self, caller: Caller, reason: str) -> None:
        """Record that a key was not let in. Never raises."""
        if self._sources.take(caller.source):
            self.attempt("connection_refused", caller, reason=reason)
        else:
            self._refusals[_budget_key(caller)].omitted += 1

    def problem(self) -> str | None:
        """Why guests' calls cannot be logged, or are about not to be, in words that are fit for anyone to read."""
        try:
            self._files.check()
        except OSError as error:
            return DISK_FULL if error.errno in room.FULL else "the host cannot write its audit log"
        return DISK_FULL if room.free_bytes(self._path) < room.LOW_BYTES else None

    def close(self) -> None:
        with suppress(UserError):
            for who in self._refusals:
                self._report_omitted(who)
        self._files.close()

    def _refusal(self, caller: Caller, line_for: Callable[[int], str]) -> None:
        """Write the line that keeps as many characters of arguments as the caller's budget allows, or only count it."""
        budget = self._refusals[who := _budget_key(caller)]
        if chars := budget.chars():
            self._report_omitted(who)
            self._append(budget.charge(line_for(chars)), is_urgent=caller.may_administer)
        else:
            budget.omitted += 1
            if budget.omitted == 1:
                self._append(budget.charge(self._event("refusals_limited", who, {})), is_urgent=False)

    def _report_omitted(self, who: str) -> None:
        budget = self._refusals[who]
        if count := budget.omitted:
            self._append(budget.charge(self._event("refusals_omitted", who, {"count": count})), is_urgent=False)
            budget.omitted = 0

    def _append(self, line: str, *, is_urgent: bool, by_admin: bool = False) -> None:
        try:
            self._files.append(line, is_urgent=is_urgent, by_admin=by_admin)
        except OSError as error:
            raise self._unwritable(error) from None

    def _unwritable(self, error: OSError) -> UserError:
        if error.errno in room.FULL:
            return UserError(
                f"{DISK_FULL}, so it cannot log the call ({error.strerror}). Its owner or an admin can make room."
            )
        return UserError(f"cannot write the audit log {self._path}: {error.strerror}. No call runs until it is mended.")

    def _decision(
        self, call_id: str, call: Call, decision: str, entry: str | None, reason: str | None, chars: int
    ) -> str:
        label = min(chars, _LABEL_CHARS)
        typed: list[str] = []
        if is_plain_command(call.args, chars):
            args, truncated, is_masked = f'{{"command":{_string(call.args["command"])}}}', False, False
        else:
            kept, truncated, is_masked = self._arguments(call.tool, call.args, chars, typed)
            args = _encode(kept)
        if is_masked:
            entry, reason = (text and _quoting_no_secret(text, typed) for text in (entry, reason))
        caller, truncated = call.caller, truncated or max(len(call.tool), len(call.exec_id)) > label
        more = (f',"call_kind":{_string(call.kind)}' if call.kind else "") + (',"masked":true' if is_masked else "")
        if caller.inside:
            more += f',"in":{_string(caller.inside.name or caller.inside.address)}'
        # Put together by hand, since every call pays for it and the encoder takes twice as long.
        return (
            f'{{"version":{VERSION},"kind":"decision","id":"{call_id}","time":"{utc_time_ms(time.time_ns())}",'
            f'"caller":{_string(caller.address)},"name":{_string(caller.name) if caller.name else "null"},'
            f'"source":{_string(caller.source) if caller.source else "null"},"tool":{_string(call.tool[:label])},'
            f'"args":{args},"truncated":{"true" if truncated else "false"},"decision":"{decision}",'
            f'"entry":{_string(entry[:label]) if entry else "null"},'
            f'"reason":{_string(reason[:label]) if reason else "null"},'
            f'"exec_id":{_string(call.exec_id[:label])},"via":"{call.via}"{more}}}'
        )

    def _event(self, kind: str, caller: Caller | str, fields: Mapping[str, Any], chars: int = ARGUMENT_CHARS) -> str:
        if "args" in fields and not self.settings.log_whole_arguments:
            fields = {**fields, "args": without_contents(fields.get("tool", ""), fields["args"], [])}
        args, truncated, _ = self._arguments("", fields, chars, [])
        who = Caller(caller[:_LABEL_CHARS]) if isinstance(caller, str) else caller
        record = {"version": VERSION, "kind": "event", "time": utc_time_ms(time.time_ns()), "event": kind}
        record |= {"caller": who.address, "name": who.name, "source": who.source or None}
        return _encode({**record, "args": args, "truncated": truncated})

    def _arguments(
        self, tool: str, args: Mapping[str, Any], chars: int, typed: list[str]
    ) -> tuple[dict[str, Any], bool, bool]:
        """The arguments as they are logged, whether any was cut, and whether any was masked."""
        if self.settings.log_whole_arguments:
            return *bounded(args, chars), False
        lighter = without_contents(tool, args, typed)
        kept, truncated = bounded(lighter, chars)
        shown = masked(kept)
        return shown, truncated, shown != kept or (lighter is not args and lighter != args)


def _budget_key(caller: Caller) -> str:
    return _STRANGERS if caller.is_stranger else caller.address


def _quoting_no_secret(text: str, typed: list[str]) -> str:
    """An entry or a reason, which may quote the call. Its own record shows what ran, so any value is masked here."""
    text = text[: 4 * _LABEL_CHARS]
    if typed:  # the text may be quoted in any way, so leave out all that follows a mention of the browser
        head, browser, _ = text.partition("co browser ")
        text = head + browser + MASK if browser else text
        for word in filter(None, typed):
            text = text.replace(word, MASK)[: 4 * _LABEL_CHARS]
    return mask(text)
