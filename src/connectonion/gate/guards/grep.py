"""grep. A recursive search is steered round the secrets, and finds everything else in the usual order.

grep can leave files out by name only. So secrets that are known by name become `--exclude` options, and a folder
with any other secret below it is replaced by the entries that grep would have visited.
"""

import fnmatch
import os
import re
from collections.abc import Iterator

from connectonion.gate.guards.program import Arguments, Program, Syntax
from connectonion.gate.guards.request import FolderWalk, GuardRequest, unsafe
from connectonion.gate.secrets import secret_error
from connectonion.gate.secrets.rules import prefixes

_MAX_OPERANDS = 10_000
_RECURSIVE = ("--recursive", "--dereference-recursive")


def _grep(request: GuardRequest, arguments: Arguments) -> list[str] | None:
    patterns = 0 if arguments.has("--regexp", "--file") else 1
    paths = arguments.operands[patterns:]
    if not _recurses(arguments) or arguments.incomplete or len(arguments.operands) < patterns:
        request.reads(*paths)
        return None
    public = [path for path in paths if path == "-" or not request.secrets.covers(path, request.cwd)]
    if paths and not public:
        raise secret_error(paths[0])
    search = _Search(request, arguments)
    operands = [operand for path in public for operand in search.operands_for(path)] if paths else search.in_cwd()
    if len(operands) > max(_MAX_OPERANDS, len(paths)):
        raise unsafe(paths[0] if paths else ".", "has too many files beside its secrets; name a smaller folder")
    options = [word for given in arguments.options for word in given.words()] + search.own_options()
    if operands != paths:
        options.insert(0, "-H")  # as for a folder; the caller's -h comes later and wins
    if search.has_split and not operands:
        options.append(f"--exclude={os.devnull}")
        operands = [os.devnull]
    return [*options, "--", *arguments.operands[:patterns], *operands]


def _recurses(arguments: Arguments) -> bool:
    recurses = False
    for given in arguments.options:
        if given.option.name in _RECURSIVE:
            recurses = True
        elif given.option.name == "--directories" and given.values:
            recurses = "recurse".startswith(given.values[0])
    return recurses


def _matches(name: str, glob: str) -> bool:
    return fnmatch.fnmatchcase(name, glob.replace("[^", "[!"))


class _Search:
    def __init__(self, request: GuardRequest, arguments: Arguments) -> None:
        self._request = request
        self._arguments = arguments
        self._walk = FolderWalk(request)
        self._follows = arguments.has("--dereference-recursive")
        self._reads_devices = any("read".startswith(action) for action in arguments.values("--devices"))
        self._skipped_folders = [glob.rstrip("/") for glob in arguments.values("--exclude-dir")]
        self._filters = [given for given in arguments.options if given.option.name in ("--include", "--exclude")]
        self._named_files: list[str] = []
        self.has_split = False

    def own_options(self) -> list[str]:
        """They come after the caller's, since the last matching --include or --exclude wins."""
        options = []
        if self._arguments.has("--exclude") and not self._arguments.has("--exclude-from"):
            # An operand is matched by its whole path, where a file that grep finds is matched by its name.
            options = ["--include=" + re.sub(r"[\\*?\[]", r"\\\g<0>", path) for path in self._named_files]
        names = self._request.secrets.rules.names
        return [*options, *(f"--{kind}={name}" for kind in ("exclude", "exclude-dir") for name in names)]

    def in_cwd(self) -> list[str]:
        hidden = self._hidden(".")
        return list(self._split(".", "", hidden)) if hidden else []

    def operands_for(self, path: str) -> list[str]:
        if path == "-" or not self._request.secrets.require_public(path, self._request.cwd).is_folder:
            return [path]
        suffixes = [path, *(path[slash.end() :] for slash in re.finditer("/(?=[^/])", path))]
        hidden = self._hidden(path)
        if hidden and not all(map(self._enters, suffixes)):
            self.has_split = True
            return []
        return list(self._split(path, path.rstrip("/") + "/", hidden)) if hidden else [path]

    def _hidden(self, root: str) -> set[str]:
        """The secrets below a folder that the options for names will miss, relative to it."""
        secrets = self._request.secrets
        real = secrets.require_public(root, self._request.cwd).path
        if self._follows or self._reads_devices or secrets.needs_walk(real):
            found = self._walk.secrets(root, follow=self._follows, enter=lambda p: self._enters(os.path.basename(p)))
            return {path for path in found if not secrets.rules.is_secret_name(*os.path.split(f"{real}/{path}"))}
        return {os.path.relpath(place, real) for place in secrets.known_below(real)}

    def _split(self, root: str, shown: str, hidden: set[str]) -> Iterator[str]:
        self.has_split = True
        on_the_way = {folder for path in hidden for folder in prefixes(path)}
        real = self._request.secrets.require_public(root, self._request.cwd).path

        def visit(prefix: str) -> Iterator[str]:
            folder = f"{real}/{prefix}"
            for entry in self._walk.listing(root, folder):
                relative = prefix + entry.name
                if relative in hidden or not self._visits(folder, entry):
                    continue
                if relative in on_the_way:
                    yield from visit(f"{relative}/")
                    continue
                if not os.path.isdir(entry):
                    self._named_files.append(shown + relative)
                yield "./-" if shown + relative == "-" else shown + relative

        return visit("")

    def _visits(self, folder: str, entry: os.DirEntry[str]) -> bool:
        """Whether grep would read an entry that it came across by itself."""
        if self._request.secrets.rules.is_secret_name(folder, entry.name) or (entry.is_symlink() and not self._follows):
            return False
        if os.path.isdir(entry):
            return self._enters(entry.name)
        if not (self._follows or self._reads_devices or entry.is_file()):
            return False
        if self._arguments.has("--exclude-from"):
            return True  # grep applies its filters to operands too
        for given in reversed(self._filters):
            if _matches(entry.name, given.values[0]):
                return given.option.name == "--include"
        return not self._filters or self._filters[0].option.name == "--exclude"

    def _enters(self, name: str) -> bool:
        """Only a glob that Python is sure to read as grep does may spare a folder from the check."""
        return not any(_matches(name, glob) for glob in self._skipped_folders if not re.search(r"[\\\[?]", glob))


PROGRAMS = {
    "grep": Program(
        Syntax(
            """-E|--extended-regexp -F|--fixed-regexp|--fixed-strings -G|--basic-regexp -P|--perl-regexp
            -e|--regexp=PATTERN -f|--file=FILE -i|-y|--ignore-case --no-ignore-case -w|--word-regexp -x|--line-regexp
            -z|--null-data -s|--no-messages -v|--invert-match -V|--version --help -m|--max-count=N -b|--byte-offset
            -n|--line-number --line-buffered -H|--with-filename -h|--no-filename --label=TEXT -o|--only-matching
            -q|--silent|--quiet --binary-files=TYPE -a|--text -I -d|--directories=ACTION -D|--devices=ACTION
            -r|--recursive -R|--dereference-recursive --include=GLOB --exclude=GLOB --exclude-from=FILE
            --exclude-dir=GLOB -L|--files-without-match -l|--files-with-matches -c|--count -T|--initial-tab -Z|--null
            -B|--before-context=N -A|--after-context=N -C|--context=N --group-separator=TEXT --no-group-separator
            --colour|--color[=WHEN] -U|--binary -u|--unix-byte-offsets -0 -1 -2 -3 -4 -5 -6 -7 -8 -9""",
            flag_words=r"-\d+",
        ),
        _grep,
        allows=[
            "grep .env README.md",
            "grep -e .env -n2 README.md",
            "grep -rn 'def ' src",
            "grep -r -12 Step docs",
            "grep -rl TODO --include=*.md .",
            "grep -d rec ERROR logs/",
            "grep -r",
        ],
        refuses=[
            "grep . .env",
            "grep -e . .env",
            "grep .env -e .",
            "grep -f .env -r .",
            "grep -r . .co",
            "grep -r . keys-link/",
        ],
    )
}
