"""What a model is told about `bash`. It imports nothing of the host's, so that `co mcp` starts quickly."""

from collections.abc import Mapping
from typing import Any


def describe_shell(listing: Mapping[str, Any], unlisted: str) -> str:
    """The description of `bash` for a model, from a host's listing. `unlisted` says what happens to other commands.

    The patterns come last, so that the rest survives if a client cuts the text. The listing's fields are missing
    while the host is down.
    """
    system, project = listing.get("system"), listing.get("project")
    lines = ["Run a command line on the host" + (f" ({system}), starting in {project}." if project else ".")]
    if scope := listing.get("scope"):
        reads = "any file" if scope["read"] is None else ", ".join(scope["read"]) or "nothing"
        writes, until = ", ".join(scope["write"]) or "nothing", listing["expires"]
        lines.append(f"Your role is {listing['role']}" + (f", until {until}." if until else "."))
        lines.append(f"You may read {reads}, except secrets, and write {writes}.")
    patterns = listing.get("patterns")
    if listing.get("sandboxed_shell") and scope and patterns:
        network = "the host's" if scope["network"] is True else ", ".join(scope["network"] or ["none"])
        git = "Each .git is read-only, unless it is named above."
        if listing.get("draft"):
            git = "The project is your own copy, with its own git: commit freely. Its owner reviews and applies it."
        lines.append(
            f"Any bash line runs, in a sandbox that shows only that and the system. {git} "
            f"HOME and /tmp are kept between calls, and `co sandbox restart` ends your processes. Network: {network}."
        )
        if why := listing.get("no_history"):
            lines.append(f"Note: {why}")
        if patterns[1:]:
            lines.append(f"These run outside it, in a line of their own: {', '.join(patterns[1:])}")
    elif patterns == ["*"]:
        lines.append("Any bash line runs, and that scope does not bind it." if scope else "Any bash line runs.")
    elif patterns is not None:
        lines.append(
            "No shell reads the line. Quotes, |, &&, ||, ;, globs, ~, $VAR, `< FILE`, 2>&1 and cd work; `> FILE`, "
            "$(...), loops and & do not. The default patterns cover only a program's read-only uses. Each command "
            f"must match a pattern, where * stands for any further arguments. {unlisted}"
        )
        lines.append(f"Patterns: {', '.join(patterns) or 'none'}")
    return "\n".join(lines)
