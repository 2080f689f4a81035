"""The Linux system calls that confine a spawner and all that it starts."""

import ctypes
import os
import stat
import struct
import sys

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same numbers on every architecture but Alpha
_ASK_VERSION = _PATH_BENEATH = 1

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_TRUNCATE = 1 << 14
_FILE_RIGHTS = _WRITE_FILE | _READ_FILE | _TRUNCATE
_BIND_AND_CONNECT_TCP = _SCOPE_SOCKETS_AND_SIGNALS = 3

_PR_SET_DUMPABLE, _PR_CAPBSET_DROP, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 4, 24, 36, 38
_CAPABILITIES_V3, _CAP_DAC_READ_SEARCH = 0x20080522, 2

_libc = ctypes.CDLL(None, use_errno=True)


def version() -> int:
    """Landlock's ABI version; 0 where it is missing or switched off."""
    if sys.platform != "linux":
        return 0
    return max(0, int(_libc.syscall(*map(ctypes.c_long, (_CREATE_RULESET, 0, 0, _ASK_VERSION)))))


def adopt_orphans() -> None:
    """Become the parent of what commands leave behind, so that it can be found and reaped."""
    if sys.platform == "linux":
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def confine(readable: list[str], writable: list[str]) -> None:
    """From now on: no TCP, and no file's content but these. Listing folders stays open, since names are no secret."""
    abi = version()
    rights = ((1 << {1: 13, 2: 14}.get(abi, 15)) - 1) & ~(_EXECUTE | _READ_DIR)
    handled = [rights] + [_BIND_AND_CONNECT_TCP] * (abi >= 4) + [_SCOPE_SOCKETS_AND_SIGNALS] * (abi >= 6)
    ruleset = _syscall(_CREATE_RULESET, struct.pack(f"{len(handled)}Q", *handled), 8 * len(handled), 0)
    for path in readable:
        _grant(ruleset, path, _READ_FILE)
    for path in writable:
        _grant(ruleset, path, rights)
    _drop_capabilities()
    _prctl(_PR_SET_DUMPABLE, 0)  # commands share this domain, and must not read this process
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    _syscall(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _grant(ruleset: int, path: str, rights: int) -> None:
    try:
        target = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    except OSError:
        return  # gone since it was listed
    mode = os.fstat(target).st_mode
    if not stat.S_ISLNK(mode):
        rule = struct.pack("=Qi", rights if stat.S_ISDIR(mode) else rights & _FILE_RIGHTS, target)
        # A rule that the kernel will not take (on a namespace file, say) only leaves that path closed.
        _libc.syscall(*map(ctypes.c_long, (_ADD_RULE, ruleset, _PATH_BENEATH)), rule, ctypes.c_long(0))
    os.close(target)


def _drop_capabilities() -> None:
    """Root's would let a command read other processes' environments. It keeps only the right to read any file."""
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITIES_V3, 0))
    sets = ctypes.create_string_buffer(24)
    _checked(_libc.capget(header, sets))
    for capability in range(64):
        if capability != _CAP_DAC_READ_SEARCH:
            _libc.prctl(_PR_CAPBSET_DROP, *map(ctypes.c_ulong, (capability, 0, 0, 0)))  # fails unless root
    kept = struct.unpack("6I", sets.raw)[1] & 1 << _CAP_DAC_READ_SEARCH
    _checked(_libc.capset(header, struct.pack("6I", kept, kept, 0, 0, 0, 0)))


def _prctl(option: int, value: int) -> None:
    _checked(_libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def _syscall(*args: int | bytes) -> int:
    return _checked(_libc.syscall(*(ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args)))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
