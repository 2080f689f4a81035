"""Find out what this machine can confine, by running `trial.py` in a process that can be thrown away."""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

from connectonion.core import modules
from connectonion.gate.confinement import Support
from connectonion.helper import link

# The interpreter itself, since a venv's link to it may not show inside a sandbox.
PYTHON = modules.base_python()
_PROBE_SECONDS = 30
_begun: dict[str, Callable[[], bytes]] = {}  # by project: each waits for a trial's output


def begin_probe(project: str) -> None:
    """Start the trial that `probe` is going to need, so that it runs while this process does other work.

    It runs in a fork, which takes half the time of a new Python. A process that has threads starts nothing here, since
    a fork would copy the locks that they hold.
    """
    with suppress(OSError):  # `probe` then tries the other way, and reports what fails
        if sys.platform == "linux" and project not in _begun and len(os.listdir("/proc/self/task")) == 1:
            _begun[project] = _fork_trial(_sample(project), _bubblewrap())


@cache
def probe(project: str) -> Support:
    """Which kinds of confinement work for a project. It is tried once."""
    if sys.platform != "linux":
        return Support(problem="the sandbox needs Linux. Run the host in a Linux virtual machine")
    begin_probe(project)
    try:
        output = _begun.pop(project)() if project in _begun else _trial_in_a_new_python(_sample(project), _bubblewrap())
        landlock, problem = json.loads(output)
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        return Support(problem=f"the process that tries the sandbox failed ({error}). Check that {sys.executable} runs")
    return Support(landlock, None if problem else _bubblewrap(), problem)


def _sample(project: str) -> str:
    """A file to try Landlock on: if possible, one on the project's file system."""
    settings = os.path.join(project, ".co", "host.yaml")
    return os.path.realpath(settings if os.path.isfile(settings) else sys.executable)


def _bubblewrap() -> str | None:
    return shutil.which("bwrap", path=os.pathsep.join(filter(os.path.isabs, os.get_exec_path())))


def _trial_in_a_new_python(sample: str, bubblewrap: str | None) -> bytes:
    command = modules.command(sys.executable, "view.trial", f"*{(sample, bubblewrap, PYTHON)!a}")
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, env=link.environment(), timeout=_PROBE_SECONDS
    ).stdout


def _fork_trial(sample: str, bubblewrap: str | None) -> Callable[[], bytes]:
    answer, tell = os.pipe()
    try:
        if not (pid := os.fork()):
            _be_the_trial(tell, sample, bubblewrap)
    except OSError:
        os.close(answer)
        raise
    finally:
        os.close(tell)
    return partial(_output_of, pid, answer)


def _output_of(pid: int, answer: int) -> bytes:
    with open(answer, "rb") as pipe:
        output = pipe.read()
    with suppress(ChildProcessError):  # where SIGCHLD is ignored
        os.waitpid(pid, 0)
    return output


def _be_the_trial(output: int, sample: str, bubblewrap: str | None) -> None:
    """Take the output, the variables and the time limit that a new Python would get, and run it. Never returns."""
    try:
        signal.set_wakeup_fd(-1)  # or the parent's event loop would act on this process's signals
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
        signal.alarm(_PROBE_SECONDS)
        os.dup2(output, 1)
        for name in os.environ.keys() - link.environment().keys():
            del os.environ[name]
        from connectonion.view.trial import main

        main(sample, bubblewrap, PYTHON)
    finally:
        os._exit(0)
