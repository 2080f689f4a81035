"""Random command lines in the supported syntax, and a folder for them to run in, to compare with real bash."""

import os
import random

FILES = [
    *["a", "b", "B", "ab", "abc", "a.txt", "b.txt", "A.txt", "a b", "a-b", "a]b", "[a]", "a*", "1", "12", "é", "日本"],
    *[".hidden", ".h.txt", "d/a", "d/b.txt", "d/.x", "d/e/f.txt", "d-e/a", "d e/a", "x!", "^", os.fsdecode(b"\xff")],
]
_PLAIN = ["a", "b", "ab", "d", "1", "2", ".txt", "-", "=", ":", ".", "é", "%", "+", "@", "a#", "a!", "a~", "{}", "@{1}"]
_GLOBS = [
    *["*", "*", "?", "??", "*.txt", ".*", "d/*", "*/", "*/*", "*/a", "d//*", "*//a", "./*", "d/../?", "**", "*b*"],
    *["[ab]", "[!a]", "[^a]*", "[a-c]*", "[c-a]", "[]a]", "[a-]", "a[", "a]", "[[:alpha:]]", "[[:upper:]]*", "l*/*"],
    *[
        "[[:digit:]]*",
        "[![:alnum:]]*",
        "*[[:space:]]*",
        "*[[:punct:]]",
        "[.]h*",
        "[a'-'c]",
        "['!'a]",
        "\\[*",
        "[[=a=]b]",
    ],
]
_QUOTABLE = [*"ab *?[]|&;<>()#~{},!=:\t\né", "  ", "$HOME", "`x`", "$(x)", "\\", '"', "'", "-n"]
_ANSI = ["a", " ", "*", r"\t", r"\n", r"\\", r"\'", r"\"", r"\x41", r"\xff", r"\101", r"\u00e9", r"\e", r"\cA", r"\q"]
_VARIABLES = ["$HOME", "${HOME}", "$USER", "${USER}", "${LOGNAME}", "$UNSET", "${UNSET}", "${PWD}", "${TZ}"]
_REDIRECTS = ["2>&1", ">&2", "1>&2", ">/dev/null", "2> /dev/null", "&>/dev/null", ">>/dev/null", "< a.txt", "<d/b*"]
_FILTERS = ["wc -c", "sort", "cat", "tr a-z A-Z", "LC_ALL=C sort -r", "uniq -c", "cut -c1-5", "tail -n 1"]
_OTHERS = ["pwd", "cat a.txt", "cat missing", "ls d", "cd d", "cd ..", "cd link", "cd missing", "cd 'd e'", "cd d/e/.."]


def make_folder(root):
    """Fill `root`, and return it with the environment that the lines expect."""
    root = os.path.realpath(root)
    for name in FILES:
        os.makedirs(os.path.dirname(os.path.join(root, name)), exist_ok=True)
        with open(os.path.join(root, name), "wb") as file:
            file.write(b"in " + os.fsencode(name) + b"\n")
    os.symlink("d/e", os.path.join(root, "link"))
    os.symlink("nowhere", os.path.join(root, "lost"))
    home = os.path.join(root, "d e")
    variables = {"USER": " a  *.txt ", "LOGNAME": "[ab]", "LC_ALL": "C.UTF-8", "TZ": "UTC"}
    return root, {"PATH": os.defpath, "HOME": home, **variables}


def word(rng: random.Random) -> str:
    start = rng.choice(["~", "~/", "x=~/", "x=a:~", "--x=~"]) if rng.random() < 0.08 else ""
    if start.endswith("~"):
        return start
    return start + "".join(_piece(rng) for _ in range(rng.choice([1, 1, 1, 2, 2, 3])))


def words(rng: random.Random) -> str:
    return "".join(rng.choice([" ", " ", "  ", "\t", " \\\n"]) + word(rng) for _ in range(rng.randrange(5)))


def line(rng: random.Random) -> str:
    """Uses only shipped commands, and prints the same every time: no stage of a pipeline stops reading early."""
    text = _pipeline(rng)
    for _ in range(rng.randrange(4)):
        text += rng.choice([";", " ; ", "\n", " && ", "&&", " || ", " &&\n ", " # it's; a | note\n"]) + _pipeline(rng)
    return text + rng.choice(["", "", "", ";", "\n", " # end"])


def _pipeline(rng):
    text = "echo" + rng.choice(["", "", " -n", " -e"]) + words(rng) if rng.random() < 0.6 else rng.choice(_OTHERS)
    for _ in range(rng.choice([0, 0, 0, 1, 2])):
        # The wording of an error differs between bash and the host, so only a real program's may reach stdout.
        text += " " + rng.choice(_REDIRECTS[1:7] if text.startswith(("cd", "echo", "pwd")) else _REDIRECTS[:7])
    if text in ("cat a.txt", "pwd") and rng.random() < 0.5:
        text = f"{rng.choice(_FILTERS)} {rng.choice(_REDIRECTS[7:])}"
    for _ in range(rng.choice([0, 0, 0, 1, 2])):
        text += rng.choice(["|", " | ", " |\n"]) + rng.choice(_FILTERS)
    return text


def _piece(rng):
    def some(choices):
        return [rng.choice(choices) for _ in range(rng.randrange(4))]

    match rng.randrange(9):
        case 0:
            return "'" + "".join(some(_QUOTABLE)).replace("'", "'\\''") + "'"
        case 1:
            escaped = ["".join("\\" + c if c in '\\"$`' else c for c in text) for text in _QUOTABLE]
            return '"' + "".join(some([*escaped, *_VARIABLES, "\\a", "\\\n", "$ "])) + '"'
        case 2:
            return "$'" + "".join(some(_ANSI)) + "'"
        case 3:
            return "\\" + rng.choice([*"a *?[|&;<>()#~{$`'\"\\", "\na"])
        case 4:
            return rng.choice(_VARIABLES)
        case 5 | 6:
            return rng.choice(_GLOBS)
    return rng.choice(_PLAIN)
