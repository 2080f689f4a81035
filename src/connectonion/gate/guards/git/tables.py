"""The read-only options of git's commands, in the order of their man pages."""

from functools import partial

from connectonion.gate.guards.syntax import Syntax

_DIFF = """
    -p|-u|--patch -s|--no-patch -U|--unified[=N] --output-indicator-new=CHAR --output-indicator-old=CHAR
    --output-indicator-context=CHAR --raw --patch-with-raw -t --[no-]indent-heuristic --minimal --patience --histogram
    --anchored=TEXT --diff-algorithm=NAME --stat[=WIDTH] --stat-width=N --stat-name-width=N --stat-graph-width=N
    --stat-count=N --[no-]compact-summary --numstat --shortstat -X|--dirstat[=HOW] --cumulative --dirstat-by-file[=HOW]
    --summary --patch-with-stat -z --name-only --name-status --submodule[=FORMAT] --[no-]color[=WHEN]
    --[no-]color-moved[=MODE] --[no-]color-moved-ws=MODES --word-diff[=MODE] --word-diff-regex=REGEX
    --color-words[=REGEX] --no-renames --[no-]rename-empty --check --ws-error-highlight=KIND --full-index --binary
    --[no-]abbrev[=N] -B|--break-rewrites[=N] -M|--find-renames[=N] -C|--find-copies[=N] --[no-]find-copies-harder
    -D|--irreversible-delete -l=N --diff-filter=LETTERS -S=TEXT -G=REGEX --find-object=OBJECT --pickaxe-all
    --pickaxe-regex -O=FILE --skip-to=PATH --rotate-to=PATH -R --[no-]relative[=PATH] -a|--[no-]text --ignore-cr-at-eol
    --ignore-space-at-eol -b|--ignore-space-change -w|--ignore-all-space --ignore-blank-lines
    -I|--ignore-matching-lines=REGEX --inter-hunk-context=N -W|--[no-]function-context --[no-]exit-code --quiet
    --no-ext-diff --no-textconv --ignore-submodules[=WHEN] --src-prefix=TEXT --dst-prefix=TEXT --no-prefix
    --default-prefix --line-prefix=TEXT --ita-invisible-in-index --ita-visible-in-index --[no-]follow -r -m -c --cc --dd
    --[no-]diff-merges=FORMAT --combined-all-paths --max-depth=N -h
"""
_REVISIONS = """
    -n|--max-count=N --skip=N --after|--since=DATE --since-as-filter=DATE --before|--until=DATE --max-age=TIME
    --min-age=TIME --author=REGEX --committer=REGEX --grep-reflog=REGEX --grep=REGEX --all-match --invert-grep
    -i|--regexp-ignore-case --basic-regexp -E|--extended-regexp -F|--fixed-strings -P|--perl-regexp --remove-empty
    --[no-]merges --[no-]min-parents[=N] --[no-]max-parents[=N] --first-parent --exclude-first-parent-only --not --all
    --branches[=GLOB] --tags[=GLOB] --remotes[=GLOB] --glob=GLOB --exclude=GLOB --exclude-hidden=SECTION --reflog
    --single-worktree --ignore-missing --bisect --cherry-mark --cherry-pick --left-only --right-only --cherry
    -g|--walk-reflogs --merge --boundary --simplify-by-decoration --show-pulls --full-history --dense --sparse
    --simplify-merges --ancestry-path[=COMMIT] --date-order --author-date-order --topo-order --reverse --no-walk[=HOW]
    --do-walk --pretty[=FORMAT] --format[=FORMAT] --[no-]abbrev-commit --oneline --encoding=NAME --[no-]expand-tabs[=N]
    --[no-]notes[=REF] --show-notes[=REF] --show-notes-by-default --[no-]standard-notes --no-show-signature
    --relative-date --date=FORMAT --parents --children --left-right --[no-]graph --show-linear-break[=TEXT] --root
    --no-commit-id --always --count
"""
_LOG = """
    --[no-]decorate[=HOW] --decorate-refs=GLOB --decorate-refs-exclude=GLOB --clear-decorations --[no-]source
    --[no-]mailmap --[no-]use-mailmap --full-diff --log-size -L=RANGE -q --end-of-options
"""
_MAN = {"--help": "starts a manual viewer; use -h"}
_REFUSED = {
    **_MAN,
    "--output": "writes a file",
    "--ext-diff --textconv --show-signature --alternate-refs": "starts another program",
    "--remerge-diff": "writes objects and starts merge drivers",
    "--stdin": "takes arguments that cannot be checked",
}


_git = partial(Syntax, spelling="in order")


def _history(options: str) -> Syntax:
    return _git(options, _REFUSED, abbreviations=False, flag_words=r"-\d+")


LOG = _history(f"{_DIFF} {_REVISIONS} {_LOG}")
DIFF = _history(f"{_REVISIONS} {_DIFF} --staged|--cached --merge-base --no-index --base --ours --theirs -q")

# Groups of the options of `git log` and `git show`. An option in no group is assumed to read files' contents.
_SUMMARIES = "--no-patch --name-only --name-status --stat --numstat --shortstat --summary"
_NAMES = """--stat-width --stat-name-width --stat-graph-width --stat-count --compact-summary --diff-filter -z
    --no-renames --find-renames --find-copies --find-copies-harder --follow --no-follow --color --no-color
    --abbrev --no-abbrev --relative --no-relative --no-ext-diff --no-textconv -h"""
_LOOKS = "--pretty --format --oneline --abbrev-commit --date --decorate --no-decorate --no-notes --no-show-signature"


def _names(options: str) -> frozenset[str]:
    return frozenset(option.name for option in Syntax(options).table.values())


IN_PLACE_OF_A_PATCH = frozenset(_SUMMARIES.split())
WITHOUT_CONTENTS = _names(f"{_SUMMARIES} {_NAMES} {_REVISIONS} {_LOG}") - {"-L", "--end-of-options"}
FOR_ONE_COMMIT = _names(f"{_DIFF} {_LOOKS}")  # with only these, `git show` shows just the commits that it is given

SHORTLOG = _history(
    f"{_DIFF} {_REVISIONS} -n|--numbered -s|--summary -e|--email -c|--committer -w[=WIDTH] --[no-]group=FIELD"
)
BLAME = _history(
    f"""{_DIFF} {_REVISIONS} --incremental -b --[no-]root --show-stats --[no-]progress --score-debug -f|--show-name
    -n|--show-number -p|--porcelain --line-porcelain -c -t -l -s -e|--[no-]show-email -w --ignore-rev=COMMIT
    --[no-]ignore-revs-file=FILE --[no-]color-lines --[no-]color-by-age -S=FILE --contents=FILE -L=RANGE"""
)
STATUS = _git(
    """-v|--[no-]verbose -s|--[no-]short -b|--[no-]branch --[no-]show-stash --[no-]ahead-behind --[no-]long
    --[no-]porcelain[=VERSION] -z|--[no-]null -u|--[no-]untracked-files[=MODE] --[no-]ignored[=MODE]
    --[no-]ignore-submodules[=WHEN] --[no-]column[=STYLE] --[no-]renames -M|--find-renames[=N] -h""",
    _MAN,
)
BRANCH = _git(
    """-v|--[no-]verbose -q|--quiet --[no-]color[=WHEN] -r|--remotes -a|--all -l|--list --show-current
    --with|--contains[=COMMIT] --without|--no-contains[=COMMIT] --merged[=COMMIT] --no-merged[=COMMIT]
    --points-at=OBJECT
    --[no-]abbrev[=N] --[no-]column[=STYLE] --[no-]sort=KEY -i|--[no-]ignore-case --[no-]format=FORMAT
    --omit-empty -h""",
    {
        **_MAN,
        "-d|-D|--delete": "deletes a branch",
        "-m|-M|--move": "renames a branch",
        "-c|-C|--copy -f|--force -t|--[no-]track --create-reflog --recurse-submodules --no-list": "makes a branch",
        "-u|--set-upstream-to --set-upstream --unset-upstream --edit-description": "changes a branch's settings",
    },
    next_word=dict.fromkeys(("--contains", "--no-contains", "--merged", "--no-merged"), ".*"),
)
TAG = _git(
    """-l|--list -n[=LINES] --contains[=COMMIT] --no-contains[=COMMIT] --merged[=COMMIT] --no-merged[=COMMIT]
    --points-at[=OBJECT] --[no-]column[=STYLE] --[no-]sort=KEY -i|--[no-]ignore-case --[no-]format=FORMAT
    --[no-]color[=WHEN] --omit-empty -h""",
    {
        **_MAN,
        "-d|--delete": "deletes a tag",
        "-v|--verify": "starts another program",
        """-a|--annotate -s|--sign -u|--local-user -f|--force -m|--message -F|--file -e|--edit --create-reflog
        --cleanup --trailer""": "makes a tag",
    },
    next_word=dict.fromkeys(("--contains", "--no-contains", "--merged", "--no-merged", "--points-at"), ".*"),
)
CHECK_IGNORE = _git("-q|--quiet -v|--verbose -n|--non-matching -z --stdin --[no-]index -h", _MAN)
REMOTE = _git("-v|--[no-]verbose -n --push --all -h", _MAN)
LS_FILES = _git(
    """-z -t -v -f -c|--cached -d|--deleted -m|--modified -o|--others -i|--ignored -s|--stage -k|--killed
    --[no-]directory --eol --[no-]empty-directory -u|--unmerged --resolve-undo -x|--exclude=GLOB -X|--exclude-from=FILE
    --exclude-per-directory=FILE --exclude-standard --full-name --[no-]recurse-submodules --error-unmatch
    --with-tree=TREE --[no-]abbrev[=N] --debug --deduplicate --sparse --format=FORMAT -h""",
    _MAN,
)
DESCRIBE = _git(
    """--contains --debug --all --tags --[no-]long --first-parent --[no-]abbrev[=N] --exact-match --candidates=N
    --[no-]match=GLOB --[no-]exclude=GLOB --always --dirty[=MARK] --broken[=MARK] -h""",
    _MAN,
)
CONFIG = _git(
    """--get -l|--list --global --system --local --worktree -f|--file=FILE --blob=OBJECT --fixed-value
    -t|--[no-]type=TYPE --bool --int --bool-or-int --bool-or-str --path --expiry-date -z|--null --name-only
    --[no-]includes --show-origin --show-scope --default=VALUE -h""",
    {
        **_MAN,
        "--add --replace-all --unset --unset-all --rename-section --remove-section --no-get": "changes settings",
        "-e|--edit": "starts an editor",
    },
)
GREP = _git(
    """--cached --untracked --[no-]exclude-standard --[no-]recurse-submodules -v|--invert-match -i|--ignore-case
    -w|--word-regexp -a|--text -I --no-textconv -r|--[no-]recursive --max-depth=N -E|--extended-regexp -G|--basic-regexp
    -F|--fixed-strings -P|--perl-regexp -n|--[no-]line-number --[no-]column -h -H --full-name -z|--null -c|--count
    -l|--name-only|--files-with-matches -L|--files-without-match -o|--only-matching --[no-]color[=WHEN] --[no-]break
    --[no-]heading -C|--context=N -B|--before-context=N -A|--after-context=N --threads=N -p|--show-function -q|--quiet
    -W|--function-context -f=FILE -e=PATTERN --and --or --not --all-match -m|--max-count=N
    -0 -1 -2 -3 -4 -5 -6 -7 -8 -9""",
    {
        **_MAN,
        "-O|--open-files-in-pager --textconv --ext-grep": "starts another program",
        "--no-index": "searches files that git does not know; use grep -r or rg",
    },
    permutes=False,
    flag_words="[()]",
)
