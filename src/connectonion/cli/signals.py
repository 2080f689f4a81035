"""End `co` tidily on a signal."""

import signal


def leave_on_signals() -> None:
    """Unwind on a signal that would end the process, so that calls are cancelled and files and terminals put right."""

    def leave(number: int, _frame: object) -> None:
        raise SystemExit(128 + number)

    ending = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
    for number in ending:
        if signal.getsignal(number) is signal.SIG_DFL:  # under nohup it stays ignored
            signal.signal(number, leave)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, (*ending, signal.SIGINT, signal.SIGPIPE))  # a parent may block them
