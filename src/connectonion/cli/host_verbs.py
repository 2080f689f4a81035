"""Which command lines a sharing process runs. The launcher asks, so this imports nothing."""

_HOST_VERBS = ("call", "rsh", "cp", "job", "tools", "shell", "ask", "forward")
# These reach no host. They are shared only to save importing the gate, which is most of their time.
LOCAL_VERBS = ("check", "status", "draft")


def is_shared(words: list[str]) -> bool:
    """Whether the words after `co` are a verb that reaches a host, or one of `LOCAL_VERBS`."""
    verbs = _HOST_VERBS + LOCAL_VERBS
    return bool(words) and (words[0] in verbs or is_on(words) or words[:2] == ["ssh-config", "--proxy"])


def is_on(words: list[str]) -> bool:
    return words[0].startswith("--") and any(word.partition("=")[0] == "--on" for word in words)
