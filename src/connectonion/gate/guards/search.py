"""grep, rg and find. A search of folders skips the secrets, and finds everything else in the usual order.

rg can be told to leave out any path, but GNU grep only a name, and other greps nothing. So for grep, a folder with a
secret below it that no option leaves out is replaced by the entries that grep would have visited.
"""

import fnmatch
import os
import re
from collections import deque
from collections.abc import Iterator

from connectonion.access.paths import prefixes, within
from connectonion.gate.guards.program import Arguments, Program, Syntax, not_listed, separated
from connectonion.gate.guards.request import FolderWalk, GuardRequest, literal_glob, unsafe

_MAX_OPERANDS = 10_000
_RECURSIVE = ("--recursive", "--dereference-recursive")


def _grep(request: GuardRequest, arguments: Arguments) -> list[str] | None:
    patterns = 0 if arguments.has("--regexp", "--file") else 1
    paths = arguments.operands[patterns:]
    if not _recurses(arguments) or len(arguments.operands) < patterns:
        request.reads(*paths)
        return None
    public = _without_secrets(request, paths)
    search = _GrepSearch(request, arguments)
    operands = [operand for path in public for operand in search.operands_for(path)] if paths else search.in_cwd()
    if len(operands) > max(_MAX_OPERANDS, len(paths)):
        raise unsafe(paths[0] if paths else ".", "has too many files beside its secrets; name a smaller folder")
    options = arguments.option_words() + search.own_options()
    if operands != paths:
        options.insert(0, "-H")  # as for a folder; the caller's -h comes later and wins
    if search.has_split and not operands:
        operands = [os.devnull]
        if request.flavour == "gnu":
            options.append(f"--exclude={os.devnull}")  # or -c and -L would name it
    return [*options, "--", *arguments.operands[:patterns], *operands]


def _without_secrets(request: GuardRequest, paths: list[str]) -> list[str]:
    """The operands less the secrets, which a glob may have put among them. Raises if all of them are secrets."""
    public = [path for path in paths if path == "-" or not request.secrets.covers(path, request.cwd)]
    if not public:
        request.reads(*paths)
    return public


def _recurses(arguments: Arguments) -> bool:
    recurses = False
    for use in arguments.options:
        if use.option.name in _RECURSIVE:
            recurses = True
        elif use.option.name == "--directories" and use.values:
            recurses = "recurse".startswith(use.values[0])
    return recurses


def _matches(name: str, glob: str) -> bool:
    return fnmatch.fnmatchcase(name, glob.replace("[^", "[!"))


class _GrepSearch:
    """Works out the options and operands with which a recursive grep meets no secret."""

    def __init__(self, request: GuardRequest, arguments: Arguments) -> None:
        self._request = request
        self._arguments = arguments
        self._walk = FolderWalk(request)
        self._is_gnu = request.flavour == "gnu"
        self._follows = arguments.has("--dereference-recursive") or not self._is_gnu  # others follow links under -r
        self._reads_devices = any("read".startswith(action) for action in arguments.values("--devices"))
        self._skipped_folders = [glob.rstrip("/") for glob in arguments.values("--exclude-dir")]
        self._filters = [use for use in arguments.options if use.option.name in ("--include", "--exclude")]
        self._named_files: list[str] = []
        self.has_split = False

    def own_options(self) -> list[str]:
        """The options that leave out secret names. They go last, since the last --include or --exclude wins."""
        if not self._is_gnu:
            return []
        options = []
        if self._arguments.has("--exclude") and not self._arguments.has("--exclude-from"):
            # An operand is matched by its whole path, where a file that grep finds is matched by its name.
            options = [f"--include={literal_glob(path)}" for path in self._named_files]
        names = [".co"]
        return [*options, *(f"--{kind}={name}" for kind in ("exclude", "exclude-dir") for name in names)]

    def in_cwd(self) -> list[str]:
        """The operands for a search that names none, and so covers the working folder."""
        hidden = self._hidden(".")
        if hidden:
            return list(self._split(".", "", hidden))
        return [] if self._is_gnu else ["."]

    def operands_for(self, path: str) -> list[str]:
        """What takes an operand's place: itself, or for a folder that holds a secret, its other entries."""
        if path == "-" or not self._request.resolve(path).is_folder:
            return [path]
        suffixes = [path, *(path[slash.end() :] for slash in re.finditer("/(?=[^/])", path))]
        hidden = self._hidden(path)
        if hidden and not all(map(self._enters, suffixes)):
            self.has_split = True
            return []
        return list(self._split(path, path.rstrip("/") + "/", hidden)) if hidden else [path]

    def _hidden(self, root: str) -> set[str]:
        """The secrets below a folder that `own_options` will miss, relative to it."""
        if not self._is_gnu:
            return self._walk.secrets(root, follow=True)
        return self._walk.secrets_not_named(
            root,
            follow=self._follows,
            thorough=self._reads_devices,
            enter=lambda path: self._enters(os.path.basename(path)),
        )

    def _split(self, root: str, shown: str, hidden: set[str]) -> Iterator[str]:
        """The entries that stand for a folder without its `hidden` paths. `shown` is the prefix of their names."""
        self.has_split = True
        on_the_way = {folder for path in hidden for folder in prefixes(path)}
        real = self._request.resolve(root).path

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
        if entry.is_symlink() and not self._follows:
            return False
        if os.path.isdir(entry):
            return self._enters(entry.name)
        if not (self._follows or self._reads_devices or entry.is_file()):
            return False
        if self._arguments.has("--exclude-from"):
            return True  # grep applies its filters to operands too
        for use in reversed(self._filters):
            if _matches(entry.name, use.values[0]):
                return use.option.name == "--include"
        return not self._filters or self._filters[0].option.name == "--exclude"

    def _enters(self, name: str) -> bool:
        """Whether grep may enter a folder. Only an --exclude-dir glob that Python reads as grep does rules one out."""
        return not any(_matches(name, glob) for glob in self._skipped_folders if not re.search(r"[\\\[?]", glob))


def _rg(request: GuardRequest, arguments: Arguments) -> list[str]:
    options = ["--no-config", *_rg_options(arguments)]
    follows = arguments.has("--follow")
    if arguments.has("--files"):
        request.lists_below(*arguments.operands or ["."], follow="--follow" if follows else None)
        return separated(options, arguments.operands)
    patterns = 0 if arguments.has("--regexp", "--file") else 1
    paths = arguments.operands[patterns:]
    public = _without_secrets(request, paths)
    # Of two globs that match, the later wins, so these come after the caller's.
    left_out = [".co"]
    if not paths and request.hides("."):
        left_out = ["*"]  # it may still search its stdin
    elif len(arguments.operands) >= patterns:
        walk = FolderWalk(request)
        for root in public or ["."]:
            if root != "-" and request.resolve(root).is_folder:
                left_out += _rg_globs(request, root, walk.secrets_not_named(root, follow=follows))
    if len(left_out) > _MAX_OPERANDS:
        raise unsafe(paths[0] if paths else ".", "has too many secrets to leave out; name a smaller folder")
    return separated([*options, *(f"--glob=!{glob}" for glob in left_out)], [*arguments.operands[:patterns], *public])


def _rg_options(arguments: Arguments) -> Iterator[str]:
    """The caller's options. Globs that ignore case would outrank the guard's, so they become ordinary ones."""
    any_case = ("--iglob", "--glob") if arguments.has("--glob-case-insensitive") else ("--iglob",)
    for use in arguments.options:
        if use.option.name in any_case:
            if re.search(r"[\[\\]", use.values[0]):
                raise unsafe(use.values[0], "cannot be matched in any case here; use --glob with [aA]")
            yield "--glob=" + re.sub("[A-Za-z]", lambda letter: f"[{letter[0]}{letter[0].swapcase()}]", use.values[0])
        elif use.values and use.values[0][:1] in ("=", ""):  # rg would drop the `=` of an attached value
            yield from (use.spelling, *use.values)
        elif use.option.name != "--glob-case-insensitive":
            yield from use.words()


def _rg_globs(request: GuardRequest, root: str, paths: set[str]) -> Iterator[str]:
    """Globs for some paths below one of rg's operands.

    rg anchors a glob in its working folder. For an operand that is not a plain path below that folder, the glob
    matches the path's end in any folder instead.
    """
    plain = root.removeprefix("./").removesuffix("/")
    if root in (".", "./"):
        prefix = "/"
    else:
        prefix = literal_glob(f"/{plain}/") if {"", ".", ".."}.isdisjoint(plain.split("/")) else "**/"
    yield from (prefix + literal_glob(path) for path in sorted(paths))
    if root.startswith("/"):
        # Before it tries a glob, rg cuts its working folder off a path, even in the middle of a name.
        cwd = request.path("").rstrip("/")
        parent = os.path.dirname(cwd)
        beside = [entry.path for entry in FolderWalk(request).listing(root, parent)] if within(parent, root) else []
        for path in (*(os.path.join(root, path) for path in sorted(paths)), *beside):
            if path.startswith(cwd) and path != cwd and request.hides(path):
                yield "/" + literal_glob(path.removeprefix(cwd).removeprefix("/"))


_FIND_FLAGS = """( ) ! , -not -a -and -o -or -true -false -print -print0 -ls -prune -quit -empty -readable -writable
    -executable -nouser -nogroup -depth -d -xdev -mount -noleaf -daystart -follow -warn -nowarn -ignore_readdir_race
    -noignore_readdir_race -help --help -version --version"""
_FIND_VALUED = """-name -iname -path -ipath -wholename -iwholename -regex -iregex -regextype -lname -ilname -type -xtype
    -size -perm -links -inum -user -group -uid -gid -fstype -context -amin -atime -cmin -ctime -mmin -mtime -used
    -maxdepth -mindepth -printf -newerat -newerBt -newerct -newermt"""
_FIND_NAMES_A_FILE = re.compile("-samefile|-[ac]?newer|-newer[aBcm][aBcm]")
_FIND_REFUSED = {
    **dict.fromkeys(
        ("-exec", "-execdir", "-ok", "-okdir"), "starts another program; to search files, use grep -r or rg"
    ),
    **dict.fromkeys(("-fprint", "-fprint0", "-fprintf", "-fls"), "writes a file"),
    "-delete": "deletes files",
    "-files0-from": "takes folders from a file, and quotes its contents",
}


def _find(request: GuardRequest, arguments: Arguments) -> list[str]:
    """find prints only names, sizes and times, which are no secret. Its words are options, folders, then tests."""
    rest = deque(arguments.operands)
    options, roots = [], []
    while rest and rest[0] in ("-H", "-L", "-P", "-E"):
        options.append(rest.popleft())
    if rest and rest[0] == "--":
        rest.popleft()
    while rest and not rest[0].startswith(("-", "(", "!")):
        roots.append(rest.popleft())
    expression = list(rest)
    while rest:
        word = rest.popleft()
        if word in _FIND_REFUSED:
            raise unsafe(word, _FIND_REFUSED[word])
        if word in _FIND_FLAGS.split():
            continue
        names_a_file = _FIND_NAMES_A_FILE.fullmatch(word)
        if not names_a_file and word not in _FIND_VALUED.split():
            raise not_listed(word) if word.startswith("-") else unsafe(word, "must come before the tests, or be quoted")
        if not rest:
            raise unsafe(word, "lacks its value")
        value = rest.popleft()
        if names_a_file:
            request.describes(value)
    roots = roots or ["."]  # BSD's find would take the first test for its options
    follow = next((word for word in ("-L", "-follow") if word in options + expression), None)
    request.lists_below(*roots, follow=follow)
    return [*options, *roots, *expression]


PROGRAMS = {
    "rg": Program(
        Syntax(
            """-e|--regexp=PATTERN -f|--file=FILE -A|--after-context=N -B|--before-context=N -C|--context=N
            --[no-]binary --[no-]block-buffered -b|--[no-]byte-offset -s|--case-sensitive --color=WHEN --colors=SPEC
            --[no-]column --[no-]context-separator=TEXT -c|--count --count-matches --[no-]crlf --dfa-size-limit=SIZE
            -E|--[no-]encoding=NAME --engine=NAME --field-context-separator=TEXT --field-match-separator=TEXT --files
            -l|--files-with-matches --files-without-match -F|--[no-]fixed-strings -L|--[no-]follow -g|--glob=GLOB
            --iglob=GLOB --glob-case-insensitive --[no-]heading -h -V -.|--[no-]hidden -i|--ignore-case
            --ignore-file=FILE --[no-]ignore-file-case-insensitive --[no-]include-zero -v|--[no-]invert-match
            --[no-]json --[no-]line-buffered -n|--line-number -N|--no-line-number -x|--line-regexp -M|--max-columns=N
            --[no-]max-columns-preview -m|--max-count=N -d|--maxdepth|--max-depth=N --max-filesize=SIZE --[no-]mmap
            -U|--[no-]multiline --[no-]multiline-dotall --no-config --[no-]ignore --[no-]ignore-dot --[no-]ignore-vcs
            --[no-]ignore-exclude --[no-]ignore-files --[no-]ignore-global --[no-]ignore-messages --[no-]ignore-parent
            --[no-]messages --[no-]require-git --[no-]unicode -0|--null --null-data --[no-]one-file-system --no-pre
            -o|--only-matching --path-separator=CHAR --passthrough|--passthru -P|--[no-]pcre2 --pcre2-version
            --[no-]pcre2-unicode --[no-]auto-hybrid-regex -p|--pretty -q|--quiet --regex-size-limit=SIZE --no-search-zip
            -r|--replace=TEXT -S|--smart-case --sort=KEY --sortr=KEY --[no-]sort-files --[no-]stats --stop-on-nonmatch
            -a|--[no-]text -j|--threads=N --[no-]trim -t|--type=TYPE -T|--type-not=TYPE --type-add=SPEC --type-list
            --type-clear=TYPE -u|--unrestricted --vimgrep -H|--with-filename -I|--no-filename -w|--word-regexp""",
            {
                "--pre --pre-glob -z|--search-zip --hostname-bin": "starts another program",
                "--debug --trace": "quotes files that cannot be checked for secrets",
            },
            abbreviations=False,
            aliases={r"(-[ABCEMTdefgjmrt])=([^=].*)": r"\1\2"},
        ),
        _rg,
        allows=[
            "rg -n 'def ' src --sort path",
            "rg .env README.md",
            "rg -S -tpy -C1 add --sort=path .",
            "rg -g=*.log -e ERROR -e == --sort path logs",
            "rg --iglob *.MD -c e --sort path docs",
            "rg --files --hidden --no-ignore --sort path deploy",
            "rg -o -r '' -e = .env.example",
        ],
        refuses=[
            "rg . .env",
            "rg .env -e .",
            "rg -f .env",
            "rg --json= .env README.md",
            "rg -f=.env",
            "rg -nf=.env",
            "rg -uuu . .co",
            "rg --pre ./ls a",
            "rg -nz a",
            "rg --ignore-file .env a",
            "rg --hostname-bin=./ls a",
        ],
    ),
    "find": Program(
        check=_find,
        shows_contents=False,
        allows=[
            "find src docs -type f ( -name *.py -o -iname *.MD ) -not -path */old*",
            "find -maxdepth 1 -name .env* -printf '%p %s\\n'",
            "find -L deploy -newer README.md -o -name -delete -print0",
        ],
        refuses=[
            "find . -exec ./ls ;",
            "find . -name x -o -execdir ./ls {} +",
            "find . -ok ./ls ;",
            "find empty -delete",
            "find . -name -name -delete",
            "find . -fprint marker",
            "find . -fprintf marker %p",
            "find . -fls marker",
            "find -files0-from .env",
            "find -D exec .",
            "find . -name",
        ],
    ),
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
    ),
}
