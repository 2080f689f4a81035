"""Show somebody else's text on a terminal without letting it drive the terminal."""


def printable(text: str) -> str:
    """One line, with newlines, escapes and invisible or direction-changing characters spelt out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_lines(text: str) -> str:
    """As `printable`, for prose that may keep its line breaks and tabs."""
    return "\n".join("\t".join(map(printable, line.split("\t"))) for line in text.split("\n"))
