"""Write a parsed line back as text that means the same."""

from connectonion.shell.quote import quote
from connectonion.shell.tree import Command, Line, Part, Redirection, Text, Variable, Word

_NOTHING = Text("", quoted=True)  # the parser begins each double quote with one


def spell_line(line: Line) -> str:
    words: list[str] = []
    for step in line.steps:
        words += step.condition, " | ".join(map(_spell_command, step.pipeline))
    return " ".join(words[1:])


def spell_word(word: Word) -> str:
    return quote(word) if isinstance(word, str) else "".join(_spell_part(part) for part in word if part != _NOTHING)


def _spell_command(command: Command) -> str:
    words = [*(word for _, word in command.prefixes), *command.words]
    return " ".join([*map(spell_word, words), *map(_spell_redirection, command.redirections)])


def _spell_part(part: Part) -> str:
    if isinstance(part, Variable):
        return f'"${{{part.name}}}"' if part.quoted else f"${{{part.name}}}"
    return quote(part.value) if part.quoted else part.value


def _spell_redirection(redirection: Redirection) -> str:
    fd, target = redirection.fd, redirection.target
    if isinstance(target, int):
        return f"{fd}>&{target}"
    return (f"{fd}>" if fd else "<") + ("/dev/null" if target is None else spell_word(target))
