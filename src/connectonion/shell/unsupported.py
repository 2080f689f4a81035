"""What lies outside the subset of bash: the name of each construct, and what to use instead."""

from connectonion.shell.tree import Malformed, Unsupported

_TWO_CALLS = "Run the inner command first, and put its output in the next call"
_EACH_CALL = "Make one call for each round, or use a glob"
_CHAIN = "Join the commands with && and || instead"

_CONSTRUCTS = {
    "$(": ("command substitution `$(...)`", _TWO_CALLS),
    "`": ("command substitution with backticks", _TWO_CALLS),
    "$((": ("arithmetic expansion `$((...))`", "Work the number out in the caller"),
    "$[": ("arithmetic expansion `$[...]`", "Work the number out in the caller"),
    "${": ("parameter expansion `${...}` other than a plain ${NAME}", "Write the value out"),
    "$?": ("the exit status `$?`", "Use && or ||, or read the call's exit code"),
    "$V$": ("a lone `$` in a word with an unquoted variable", "Put the word in double quotes"),
    "<(": ("process substitution `<(...)`", "Use a pipe, with - as the file name"),
    ">(": ("process substitution `>(...)`", "Use a pipe"),
    "<<": ("a here-document `<<`", "Pipe the text in with echo, or send it as the call's stdin"),
    "<<<": ("a here-string `<<<`", "Pipe the text in with echo"),
    "&": ("a background job `&`", "Make separate calls, which run side by side; quote a & that is text"),
    "(": ("a subshell or function `(...)`", "Drop the parentheses, or quote them if they are text"),
    ")": ("a subshell or function `(...)`", "Drop the parentheses, or quote them if they are text"),
    "{,}": ("brace expansion `{a,b}`", "Write the words out, or quote the braces if they are text"),
    "~user": ("`~user`", "Write the folder's path, or quote the ~ if it is text"),
    "=": ("a variable assignment on its own", "Put it in front of the command that needs it"),
    "[]=": ("an array assignment", "Quote the word if it is a program's name"),
}

_FIRST_WORDS = {
    word: (name.format(word), instead)
    for words, name, instead in [
        ("for while until select do done in", "a loop (`{}`)", _EACH_CALL),
        ("if then elif else fi case esac [[ ]]", "a conditional (`{}`)", _CHAIN),
        ("{ }", "a group in braces (`{}`)", "Drop the braces"),
        ("!", "a leading `{}`", "Swap && and ||"),
        ("time", "the keyword `{}`", "Read duration_ms in the result"),
        ("function coproc", "the keyword `{}`", "Write the commands out"),
        ("export set unset declare local alias shopt", "the shell builtin `{}`", "Calls keep no shell state"),
        ("source . eval exec command builtin", "the shell builtin `{}`", "Name the program itself"),
        ("exit return trap wait", "the shell builtin `{}`", "A line's exit code is that of its last command"),
        ("pushd popd", "the shell builtin `{}`", "Use cd"),
    ]
    for word in words.split()
}

# Bash gives these a value of its own. Taking them for unset variables would silently change a line's meaning.
SHELL_VARIABLES = frozenset(
    {"_", "BASH", "BASHOPTS", "BASHPID", "DIRSTACK", "EPOCHREALTIME", "EPOCHSECONDS", "GROUPS", "HISTCMD"}
    | {"HOSTTYPE", "IFS", "LINENO", "MACHTYPE", "OLDPWD", "OPTERR", "OPTIND", "OSTYPE", "PIPESTATUS"}
    | {"PPID", "PS4", "RANDOM", "SECONDS", "SHELLOPTS", "SHLVL", "SRANDOM"}
)


def unsupported(name: str, instead: str) -> Unsupported:
    return Unsupported(f"{name} is not supported, as no shell reads the line. {instead}.")


def unsupported_construct(spelling: str) -> Unsupported:
    return unsupported(*_CONSTRUCTS[spelling])


def malformed(problem: str) -> Malformed:
    return Malformed(f"syntax error: {problem}.")


def check_first_word(word: str) -> None:
    if word in _FIRST_WORDS:
        raise unsupported(*_FIRST_WORDS[word])
