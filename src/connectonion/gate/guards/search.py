"""grep, rg and find. A search of folders skips the secrets and says so, and finds everything else in the usual order.

rg can be told to leave out any path. grep can be told only a name, which a public file may share. So for grep, a folder
with a secret below it is replaced by the entries that grep would have visited.
"""

import os
import re
from collections import deque
from collections.abc import Iterator, Sequence

from connectonion.access.known import PUBLIC_SETTINGS
from connectonion.access.paths import prefixes
from connectonion.gate.guards.program import Incomplete, Program
from connectonion.gate.guards.request import GuardRequest, unsafe
from connectonion.gate.guards.syntax import Arguments, Syntax, not_listed, separated
from connectonion.gate.guards.walk import FolderWalk, Hidden, literal_glob, matches, notice_of

_MOST_ADDED_BYTES = 1 << 20  # of operands and options, which is half of what Linux lets a command have
_BYTES_OF_A_WORD = 9  # what each word takes beyond its text: a NUL and a pointer
_RECURSIVE = ("--recursive", "--dereference-recursive")


def _grep(request: GuardRequest, arguments: Arguments) -> Incomplete | None:
    patterns = 0 if arguments.has("--regexp", "--file") else 1
    paths = arguments.operands[patterns:]
    if not _recurses(arguments) or len(arguments.operands) < patterns:
        request.reads(*paths)
        return None
    search = _GrepSearch(request, arguments)
    public = _without_secrets(request, paths)
    operands = [operand for path in public for operand in search.operands_for(path)] if paths else search.in_cwd()
    options = arguments.option_words() + search.own_options()
    if operands != paths:
        options.insert(0, "-H")  # as for a folder; the caller's -h comes later and wins
    if search.has_split and not operands:
        operands = [os.devnull]
        if request.flavour == "gnu":
            options.append(f"--exclude={os.devnull}")  # or -c and -L would name it
    named: Hidden = {path: "secret" for path in {*paths} - {*public} if search.wants(path, request.path(path))}
    words = [*options, "--", *arguments.operands[:patterns], *operands]
    return Incomplete(_bounded(words, arguments, paths), notice_of("grep", search.skipped | named))


def _bounded(words: list[str], arguments: Arguments, paths: Sequence[str]) -> list[str]:
    def size(words: Sequence[str]) -> int:
        return len(os.fsencode("".join(words))) + _BYTES_OF_A_WORD * len(words)

    if size(words) - size(arguments.typed) > _MOST_ADDED_BYTES:
        raise unsafe(paths[0] if paths else ".", "has too many files beside its secrets; name a smaller folder")
    return words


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


class _GrepSearch:
    """Works out the options and operands with which a recursive grep meets no secret."""

    def __init__(self, request: GuardRequest, arguments: Arguments) -> None:
        self._request = request
        self._walk = FolderWalk(request)
        self._is_gnu = request.flavour == "gnu"
        self._follows = arguments.has("--dereference-recursive") or not self._is_gnu  # others follow links under -r
        self._reads_devices = any("read".startswith(action) for action in arguments.values("--devices"))
        self._skipped_folders = [glob.rstrip("/") for glob in arguments.values("--exclude-dir")]
        self._filters: list[tuple[bool, list[str]]] = []  # whether each includes, and its globs
        for use in arguments.options:
            if use.option.name == "--exclude-from":
                self._filters.append((False, request.checkable_contents(use.values[0]).split("\n")))
            elif use.option.name in ("--include", "--exclude"):
                self._filters.append((use.option.name == "--include", [use.values[0]]))
        self._named_files: list[str] = []
        self.has_split = False
        self.skipped: Hidden = {}  # what the caller's own options would have searched, by the paths that grep prints

    def own_options(self) -> list[str]:
        """The options that keep grep from dropping a file for being an operand. The last filter that matches wins.

        grep matches an operand by its whole path, where it matches a file that it finds by the name alone.
        """
        excluded = [glob for includes, globs in self._filters if not includes for glob in globs]
        dropped = (path for path in self._named_files if _matches_operand(path, excluded)) if excluded else ()
        return [f"--include={literal_glob(path)}" for path in dropped]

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
        hidden = self._hidden(path)
        if hidden and _matches_operand(path, self._skipped_folders):
            self.has_split = True
            return []
        return list(self._split(path, path.rstrip("/") + "/", hidden)) if hidden else [path]

    def wants(self, path: str, real: str) -> bool:
        """Whether the caller's own filters let grep read a file or a folder, once it has come to it."""
        name = os.path.basename(path)
        if os.path.isdir(real):
            return not matches(name, self._skipped_folders)
        last = next((includes for includes, globs in reversed(self._filters) if matches(name, globs)), None)
        return not (self._filters and self._filters[0][0]) if last is None else last

    def _hidden(self, root: str) -> Hidden:
        # A walk may pass over a folder only if grep surely will, and Python reads some globs differently.
        sure = [glob for glob in self._skipped_folders if self._is_gnu and not re.search(r"[\\\[?]", glob)]
        return self._walk.hidden(
            root,
            follow=self._follows,
            devices=self._reads_devices,
            enter=lambda path: not matches(os.path.basename(path), sure),
        )

    def _split(self, root: str, shown: str, hidden: Hidden) -> Iterator[str]:
        """The entries that stand for a folder without its `hidden` paths. `shown` is the prefix of their names."""
        self.has_split = True
        on_the_way = {folder for path in hidden for folder in prefixes(path)}
        real = self._request.resolve(root).path

        def visit(prefix: str, only: Sequence[str] = ()) -> Iterator[str]:
            for entry in self._walk.listing(root, f"{real}/{prefix}"):
                relative = prefix + entry.name
                path, reason = shown + relative, hidden.get(relative)
                if (only and entry.name not in only) or not self._visits(entry):
                    continue
                if reason == "own folder":
                    yield from visit(f"{relative}/", PUBLIC_SETTINGS)
                elif reason:
                    self.skipped[path] = reason
                elif not os.path.isdir(entry):
                    self._named_files.append(path)
                    yield "./-" if path == "-" else path
                elif relative in on_the_way or _matches_operand(path, self._skipped_folders):
                    yield from visit(f"{relative}/")
                else:
                    yield "./-" if path == "-" else path

        return visit("")

    def _visits(self, entry: os.DirEntry[str]) -> bool:
        """Whether grep would read an entry that it came across by itself."""
        if entry.is_symlink() and not self._follows:
            return False
        is_read = self._follows or self._reads_devices or entry.is_file() or entry.is_dir()
        return is_read and self.wants(entry.name, entry.path)


def _matches_operand(path: str, globs: Sequence[str]) -> bool:
    """Whether grep takes a glob to match an operand, of which it tries the whole and each end that follows a slash."""
    ends = (path, *(path[slash.end() :] for slash in re.finditer("/(?=[^/])", path)))
    return bool(globs) and any(matches(end, globs) for end in ends)


def _rg(request: GuardRequest, arguments: Arguments) -> Incomplete | list[str]:
    options = ["--no-config", *_rg_options(arguments)]
    follows = arguments.has("--follow")
    if arguments.has("--files"):
        request.lists_below(*arguments.operands or ["."], follow="--follow" if follows else None)
        return separated([*options, "--no-ignore-messages"], arguments.operands)  # those quote lines of ignore files
    patterns = 0 if arguments.has("--regexp", "--file") else 1
    paths = arguments.operands[patterns:]
    public = _without_secrets(request, paths)
    skipped: Hidden = dict.fromkeys({*paths} - {*public}, "secret")
    left_out = []
    if not paths and request.hides("."):
        left_out, skipped = ["*"], {request.cwd: "unreadable path"}  # it may still search its stdin
    elif len(arguments.operands) >= patterns:
        walk = FolderWalk(request)
        for root in public or ["."]:
            if root != "-" and request.resolve(root).is_folder:
                hidden = walk.hidden(root, follow=follows)
                left_out += _rg_globs(request, root, hidden)
                wanted = (path for path in hidden if _rg_wants(request, arguments, root, path))
                skipped |= {os.path.join(root, path) if paths else path: hidden[path] for path in wanted}
    # Of two globs that match, the later wins, so these come after the caller's.
    words = separated([*options, *(f"--glob=!{glob}" for glob in left_out)], [*arguments.operands[:patterns], *public])
    return Incomplete(_bounded(words, arguments, paths), notice_of("rg", skipped), prefers_stdin=not paths)


def _rg_wants(request: GuardRequest, arguments: Arguments, root: str, path: str) -> bool:
    """Whether rg would have searched a path below an operand, but for its ignore files and types."""
    globs = arguments.values("--glob", "--iglob")
    unrestricted = sum(use.option.name == "--unrestricted" for use in arguments.options)
    for step in reversed([*prefixes(path)]):
        name, typed = os.path.basename(step), os.path.normpath(os.path.join(root, step))
        plain = ((glob, glob.removeprefix("!").removeprefix("**/").removesuffix("/**").strip("/")) for glob in globs)
        last = [glob for glob, rest in plain if matches(typed if "/" in rest else name, [rest])][-1:]
        if last and last[0].startswith("!"):
            return False
        if not last and name.startswith(".") and not arguments.has("--hidden") and unrestricted < 2:
            return False
    is_narrowed = any(not glob.startswith("!") for glob in globs)
    return bool(last) or not is_narrowed or os.path.isdir(request.path(os.path.join(root, path)))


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


def _rg_globs(request: GuardRequest, root: str, hidden: Hidden) -> Iterator[str]:
    """Globs for some paths below one of rg's operands.

    rg anchors a glob in its working folder. For an operand elsewhere, the glob matches the end of a path instead: all
    of the path as rg spells it, or where the operand is not plain, the part below the operand.
    """
    plain = root.removeprefix("./").removesuffix("/")
    below = re.sub(r"^(/|(\.\.(/|$))+)", "", plain)
    if root in (".", "./"):
        prefix = "/"
    elif below and not {"", ".", ".."}.isdisjoint(below.split("/")):
        prefix = "**/"
    else:
        prefix = literal_glob(f"/{plain}/") if below == plain != "" else "**/" + literal_glob(f"{plain}/".lstrip("/"))
    cwd = request.path("").rstrip("/")
    for path, reason in sorted(hidden.items()):
        globs, spelt = [prefix + literal_glob(path)], os.path.join(root, path)
        # Before it tries a glob, rg cuts its working folder off a path, even in the middle of a name.
        if spelt.startswith(cwd):
            rest = spelt.removeprefix(cwd).removeprefix("/")
            globs.append(f"/{literal_glob(rest)}" if rest else "*")
        for glob in globs:
            yield from (f"{glob}/{other}" for other in _all_but(PUBLIC_SETTINGS)) if reason == "own folder" else [glob]


def _all_but(names: Sequence[str]) -> list[str]:
    """Globs that together match every name but these, which have no character that is special in a glob."""
    starts = sorted({name[:length] for name in names for length in range(len(name) + 1)})
    globs = [start for start in starts if start and start not in names]
    for start in starts:
        letters = "".join(sorted({name[len(start) :][:1] for name in names if name.startswith(start)}))
        globs.append(f"{start}[!{letters}]*" if letters else f"{start}?*")
    return globs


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
    """Check find's words: options, folders and then tests. What passes prints only names, sizes and times."""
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
        shows_contents=lambda arguments: not arguments.has("--files"),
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
