from connectonion.core.calls import Call, Caller

ALICE = Caller("0x" + "a" * 64, name="alice")
OWNER = Caller("0x" + "b" * 64, "owner")


def start(log, command, caller=ALICE):
    return log.decision(Call("bash", {"command": command}, caller, "exec-1"), allowed=True, entry="Bash(ls *)")


def finish(log, call_id, exit_code=0):
    log.outcome(call_id, exit_code=exit_code, error_kind="failed" if exit_code else None, duration_ms=7)


def run(log, *commands, caller=ALICE):
    for command in commands:
        finish(log, start(log, command, caller))


def commands(rows):
    return [row["args"]["command"] for row in rows]
