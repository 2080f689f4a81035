"""The Linux system calls with which a spawner confines itself, and so all that it starts."""

import ctypes
import errno
import os
import resource
import stat
import struct
import sys

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same numbers on every architecture but Alpha
_ASK_VERSION = _PATH_BENEATH = 1
_NEWEST_ABI = 10

_WRITE_FILE, _READ_FILE, _REFER, _TRUNCATE, _NAMED_SOCKETS = 2, 4, 1 << 13, 1 << 14, 1 << 16
_CHANGE_FOLDER = 0x1FF0  # removing entries, and making each kind
_FILE_RIGHTS = _WRITE_FILE | _READ_FILE | _TRUNCATE | _NAMED_SOCKETS
_TCP, _UDP = 0b11, 0b1100
_ABSTRACT_SOCKETS, _SIGNALS = 1, 2
# The ABI that brought each right.
_WRITES = {1: _WRITE_FILE | _CHANGE_FOLDER, 2: _REFER, 3: _TRUNCATE, 9: _NAMED_SOCKETS}
_NETWORK = {4: _TCP, 10: _UDP}
_SCOPES = {6: _ABSTRACT_SOCKETS | _SIGNALS}
# `ls -l` and `id` ask these for users' names, and `systemctl` for its answers.
_SYSTEM_SOCKETS = ("/run/dbus", "/run/systemd", "/run/nscd", "/run/nslcd", "/run/samba", "/var/lib/sss/pipes")

_PR_SET_DUMPABLE, _PR_CAPBSET_DROP, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 4, 24, 36, 38
_CAPABILITIES_V3, _CAP_DAC_READ_SEARCH = 0x20080522, 2

SECCOMP_LIBRARY = "libseccomp.so.2"
_ALLOW, _FAIL_WITH, _MASKED_EQUAL = 0x7FFF0000, 0x50000, 7
_NEW_USER_NAMESPACE, _AF_INET, _AF_INET6, _AF_VSOCK, _INT = 0x10000000, 2, 10, 40, 0xFFFFFFFF
# Namespaces do not isolate these calls. Return ENOSYS, so that programs use their fallback.
_MISSING_CALLS = "add_key keyctl request_key open_by_handle_at bpf perf_event_open syslog io_uring_setup clone3"
_OWNER_CALLS = "chown fchown lchown fchownat chown32 fchown32 lchown32"
_PUNCH_HOLE, _NOT_EQUAL = 2, 1
_OLDER_ARCHITECTURES = {"x86_64": "x86", "aarch64": "arm"}  # whose programs the machine runs too

libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int) -> int:
    """The result of a call into the C library. Raises OSError if it failed."""
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def adopt_orphans() -> None:
    """Become the parent of what commands leave behind, so that it can be found and reaped."""
    if sys.platform == "linux":
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def working_landlock(sample: str) -> int:
    """The newest Landlock ABI that really works for the file `sample`, or 0.

    Some kernels report an ABI and then reject a part of it, and on some file systems no rule matches.
    """
    if sys.platform != "linux":
        return 0
    reported = libc.syscall(*map(ctypes.c_long, (_CREATE_RULESET, 0, 0, _ASK_VERSION)))
    return next((abi for abi in range(min(reported, _NEWEST_ABI), 0, -1) if _landlock_works(abi, sample)), 0)


def _landlock_works(abi: int, sample: str) -> bool:
    answer, tell = os.pipe()
    if not (pid := os.fork()):
        try:
            read_only(abi, [sample], [])
            os.open(sample, os.O_RDONLY)
            try:
                os.open(__file__, os.O_RDONLY)
            except PermissionError:
                os.write(tell, b"y")
        finally:
            os._exit(0)
    os.close(tell)
    with open(answer, "rb") as file:
        works = bool(file.read())
    libc.waitpid(pid, None, 0)  # unlike os.waitpid, quiet where SIGCHLD is ignored
    return works


def read_only(abi: int, readable: list[str] | None, writable: list[str]) -> None:
    """Allow no network, no signal, no write outside `writable`, and no read outside `readable` unless that is None.

    Listing folders stays open, since names are no secret.
    """
    rights = _up_to(abi, _WRITES) | (0 if readable is None else _READ_FILE)
    rules = dict.fromkeys(readable or (), _READ_FILE) | dict.fromkeys(writable, rights)
    sockets = dict.fromkeys(_SYSTEM_SOCKETS, _NAMED_SOCKETS) if rights & _NAMED_SOCKETS else {}
    _drop_privileges()
    if abi:
        _landlock([rights, _up_to(abi, _NETWORK), _up_to(abi, _SCOPES)], [*rules.items(), *sockets.items()])


def in_view_of_machine(abi: int, writable: list[str]) -> None:
    """Confine the view of the machine beyond what bubblewrap did. It shares the network, so sockets are refused."""
    read_only(abi, None, writable)
    _filter_calls(_AF_INET, _AF_INET6, _AF_VSOCK)


def in_sandbox(abi: int, processes: int | None) -> None:
    """Confine a caller's sandbox beyond what bubblewrap did: priority, limits, and calls that no namespace isolates."""
    os.nice(10)
    with open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # if the machine runs out of memory, these go before anything else
    if processes:
        resource.setrlimit(resource.RLIMIT_NPROC, at_most(resource.RLIMIT_NPROC, processes))
    _drop_privileges()
    _filter_calls(_AF_VSOCK, in_sandbox=True)
    if scopes := _up_to(abi, _SCOPES):
        _landlock([_up_to(abi, _WRITES) & (_REFER | _NAMED_SOCKETS), 0, scopes], [("/", _REFER)])


def at_most(limit: int, wanted: int) -> tuple[int, int]:
    """A soft and a hard limit. The hard one is left as it is, since nobody could raise it again."""
    hard = resource.getrlimit(limit)[1]
    return wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard


def _up_to(abi: int, rights: dict[int, int]) -> int:
    return sum(right for since, right in rights.items() if since <= abi)


def _landlock(handled: list[int], rules: list[tuple[str, int]]) -> None:
    ruleset = syscall(_CREATE_RULESET, struct.pack("3Q", *handled), 24, 0)
    for path, rights in rules:
        _grant(ruleset, path, rights)
    syscall(_RESTRICT_SELF, ruleset, 0)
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
        libc.syscall(*map(ctypes.c_long, (_ADD_RULE, ruleset, _PATH_BENEATH)), rule, ctypes.c_long(0))
    os.close(target)


def _filter_calls(*socket_families: int, in_sandbox: bool = False) -> None:
    """Refuse these kinds of socket, and a nested user namespace, whose copy of the mounts no new mask would reach."""
    seccomp = ctypes.CDLL(SECCOMP_LIBRARY)
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(_ALLOW))
    if older := _OLDER_ARCHITECTURES.get(os.uname().machine):
        checked(seccomp.seccomp_arch_add(rules, seccomp.seccomp_arch_resolve_name(older.encode())))

    def refuse(call: str, error: int, *comparison: int, unless_null: int | None = None) -> None:
        """`comparison` is an argument's position, a mask, and the value to refuse. `unless_null` is a position too."""
        tests = [struct.pack("IIQQ", comparison[0], _MASKED_EQUAL, *comparison[1:])] if comparison else []
        tests += [] if unless_null is None else [struct.pack("IIQQ", unless_null, _NOT_EQUAL, 0, 0)]
        number = seccomp.seccomp_syscall_resolve_name(call.encode())
        checked(seccomp.seccomp_rule_add_array(rules, _FAIL_WITH | error, number, len(tests), b"".join(tests)))

    for call in _MISSING_CALLS.split():
        refuse(call, errno.ENOSYS)
    refuse("unshare", errno.EPERM, 0, _NEW_USER_NAMESPACE, _NEW_USER_NAMESPACE)
    refuse("clone", errno.EPERM, 1 if os.uname().machine == "s390x" else 0, _NEW_USER_NAMESPACE, _NEW_USER_NAMESPACE)
    for family in socket_families:
        refuse("socket", errno.EACCES, 0, _INT, family)
    if in_sandbox:
        # The limit on processes is a soft one, so that the keeper can raise it. No command may.
        refuse("setrlimit", errno.EPERM, 0, _INT, resource.RLIMIT_NPROC)
        refuse("prlimit64", errno.EPERM, 1, _INT, resource.RLIMIT_NPROC, unless_null=2)
        # One such call could take the whole disk before the keeper looks. The C library writes zeros instead.
        refuse("fallocate", errno.EOPNOTSUPP, 1, _PUNCH_HOLE, 0)
        # No other user exists inside. As root, tar and its like fail unless they can seem to give files away.
        for call in _OWNER_CALLS.split() if os.geteuid() == 0 else ():
            refuse(call, 0)
    checked(seccomp.seccomp_load(rules))


def _drop_privileges() -> None:
    """Keep, of root's capabilities, at most that of reading any file, and never gain one."""
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITIES_V3, 0))
    sets = ctypes.create_string_buffer(24)
    checked(libc.capget(header, sets))
    for capability in range(64):
        if capability != _CAP_DAC_READ_SEARCH:
            libc.prctl(_PR_CAPBSET_DROP, *map(ctypes.c_ulong, (capability, 0, 0, 0)))  # fails unless root
    kept = struct.unpack("6I", sets.raw)[1] & 1 << _CAP_DAC_READ_SEARCH
    checked(libc.capset(header, struct.pack("6I", kept, kept, 0, 0, 0, 0)))
    _prctl(_PR_SET_DUMPABLE, 0)  # commands run as the same user, and must not read or trace this process
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)


def _prctl(option: int, value: int) -> None:
    checked(libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def syscall(*args: int | bytes) -> int:
    return checked(libc.syscall(*(ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args)))
