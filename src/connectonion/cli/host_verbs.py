"""Which command lines reach a host. The launcher asks, so this imports nothing."""

_HOST_VERBS = ("call", "rsh", "cp", "job", "tools", "shell", "ask", "forward")


def reaches_a_host(words: list[str]) -> bool:
    """Whether the words after `co` are a verb that a sharing process runs."""
    return bool(words) and (words[0] in _HOST_VERBS or is_on(words) or words[:2] == ["ssh-config", "--proxy"])


def is_on(words: list[str]) -> bool:
    return words[0].startswith("--") and any(word.partition("=")[0] == "--on" for word in words)
