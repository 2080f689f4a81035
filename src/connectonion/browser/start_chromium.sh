#!/bin/sh
# Playwright runs this in Chromium's place, with its driver's DevTools pipe on descriptors 3 and 4. It sends those to
# devtools_pipe.py, together with one end of a new pipe, and becomes Chromium with the other end. Chromium also keeps
# the driver's pipe open: if that closed with Python, the driver would kill Chromium before it had saved its cookies.
exec "$CO_PYTHON" -I -S -c '
import _signal as signal, _socket as socket, os, sys

relay, chromium = socket.socketpair()
fds = b"".join(fd.to_bytes(4, sys.byteorder) for fd in (relay.fileno(), 4, 3))
control = socket.socket(socket.AF_UNIX)
control.connect(os.environ["CO_PIPE_SOCKET"])
control.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)])
for fd in (3, 4):
    os.set_inheritable(os.dup(fd), True)
    os.dup2(chromium.fileno(), fd)
for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
    signal.signal(number, signal.SIG_DFL)
os.execv("/bin/sh", ["sh", "-c", "exec \"$@\"", "sh", os.environ["CO_CHROMIUM"], *sys.argv[1:]])
' "$@"
