"""Every spelling of every option in the tables, and whether the real programs agree with the tables."""

import re
import shutil

import pytest

from connectonion.access.secrets import SecretError
from connectonion.gate.guards.request import Unsafe
from connectonion.gate.guards.shipped import FAMILIES, programs

TABLES = {name: p.syntax for family in FAMILIES for name, p in programs(family).items() if p.syntax}
_UNKNOWN = re.compile(r"unrecognized|invalid option|unknown (option|switch)|wasn't expected|SELinux is not")
_LACKS_VALUE = re.compile(r"requires an argument|requires a value|missing value")
_ENDS_AT_ONCE = ("--help", "--version", "-h", "-V")


def spellings(syntax, spelling, value):
    """The ways to give an option: shortened, bundled, and with its value attached or apart."""
    option = syntax.table[spelling]
    values = ["name", value][-len(option.values) :] if option.values else []
    if spelling.startswith("--"):
        lengths = range(3 if syntax.abbreviations else len(spelling), len(spelling) + 1)
        names = [spelling[:n] for n in lengths if syntax.table.get(spelling[:n], option) == option]
        attached = [f"{name}={value}" for name in names]
    else:
        flags = [s for s, o in syntax.table.items() if re.fullmatch("-[a-z]", s) and not o.values and not o.refusal]
        names = [spelling, *(flag + spelling[1] for flag in flags[:2])]
        attached = [] if syntax.detached else [name + joint + value for name in names for joint in ("", "=")]
    return [[name, *values] for name in names] + [[word] for word in attached if len(values) < 2]


@pytest.mark.parametrize(
    "name", [name for name, syntax in TABLES.items() if syntax.refused or "FILE" in syntax.permitted]
)
def test_no_spelling_passes_a_refused_option_or_names_a_secret(pristine, name):
    syntax, tried = TABLES[name], 0
    for spelling, option in syntax.table.items():
        if option.refusal or "FILE" in option.values:
            for words in spellings(syntax, spelling, ".env"):
                for line in ([*words, "notes.txt"], ["notes.txt", *words]):
                    if words[0] in syntax.table and syntax.table[words[0]] != option:
                        continue
                    with pytest.raises((Unsafe, SecretError)):
                        print(pristine.guard([*name.split(), *line]))
                    tried += 1
    assert tried


@pytest.mark.parametrize("name", [name for name, syntax in TABLES.items() if syntax.permitted])
def test_an_unknown_option_is_refused(pristine, name):
    for word in ("--no-such-option", "-\N{SECTION SIGN}"):
        if not re.fullmatch(TABLES[name].operand_words or "", word):
            with pytest.raises(Unsafe, match="not among"):
                pristine.guard([*name.split(), word])


_GETOPT = "cat head tail nl cut wc sort uniq ls stat du df date readlink realpath sha256sum"


@pytest.mark.parametrize(
    ("toolset", "names"),
    ids=["system", "newest"],
    argvalues=[
        (
            "system",
            "sed, rg, git grep, zcat, hostname, ss, pgrep, journalctl, systemctl, vmstat, dmesg, last, lsblk, w",
        ),
        ("newest", _GETOPT.replace(" ", ", ") + ", rg"),
    ],
)
def test_the_real_program_takes_a_value_just_where_the_table_says(project, toolset, names):
    """Each line ends in a mistake, so the program stops while it reads its options."""
    project.use(toolset)
    for name in names.split(", "):
        assert shutil.which(name.split()[0], path=project.env["PATH"])
        for spelling, option in TABLES[name].table.items():
            if option.refusal or option.name in _ENDS_AT_ONCE or option.name in ("--pcre2-version", "--forks"):
                continue
            if (toolset, spelling) == ("system", "--engine"):  # ripgrep 13 takes its default when the line ends
                continue
            takes_value = option.values and not option.optional
            last = [] if takes_value else ["--no-such-option"]
            pattern = ["a"] if name == "rg" else []
            _, _, error = project.run([*name.split(), *pattern, spelling, *last], ".", {})
            assert _UNKNOWN.search(error) or (takes_value and _LACKS_VALUE.search(error)), (name, spelling, error)
