"""What a path's name alone says about it: that it is git's or a host's own, or that it starts code by itself."""

import re
from fnmatch import translate

# Other file systems drop these from a name, so that `.GIT.` or `.g\u200cit` opens `.git` there.
_UNSEEN = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")
_RESERVED = re.compile(r"(?:^|[/\\])(?:\.git|\.co|git~1|co~1|\.co-[0-9a-f]{12}-\d+)[. ]*(?:$|[/\\:])")

# Files that a shell, an editor, git, a package manager, an agent or CI acts on with nobody asking it to.
_SELF_STARTING = {
    "a shell runs it on entering the folder": ".envrc* .autoenv* .mise*.toml mise*.toml .mise/* .direnv/*",
    "an editor runs what it names": (
        ".vscode/*.json *.code-workspace .idea/* .run/* .zed/* .devcontainer/* .devcontainer.json .exrc .nvim.lua "
        ".nvimrc .vimrc .dir-locals.el .gitpod.yml"
    ),
    "CI runs it": (
        ".github/workflows/* .github/actions/* .gitlab-ci.yml .gitlab/ci/* .circleci/* .buildkite/* .travis.yml "
        "jenkinsfile azure-pipelines.yml bitbucket-pipelines.yml .drone.yml .woodpecker* .forgejo/workflows/* "
        ".gitea/workflows/*"
    ),
    "git runs what it names": (
        ".husky/* .githooks/* .pre-commit-config.yaml lefthook.y*ml .lefthook* .gitattributes .gitmodules .lfsconfig"
    ),
    "git may take its folder for a repository, and obey the settings there": "head",
    "installing or building runs what it names": (
        "package.json setup.py build.rs .cargo/config* .yarnrc* .pnpmfile.cjs binding.gyp composer.json gemfile"
    ),
    "Python or pytest runs it on starting": "*.pth *.pyc sitecustomize.py usercustomize.py conftest.py",
    "a coding agent runs what it names": ".claude/* .mcp.json .cursor/* .codex/* .gemini/*",
}
_PATTERNS = {
    reason: re.compile("|".join(f"(?:.*/)?{translate(glob)}" for glob in globs.split()), re.IGNORECASE | re.DOTALL)
    for reason, globs in _SELF_STARTING.items()
}


def is_reserved(path: str) -> bool:
    """Whether a path is in a `.git` or a `.co`, in any spelling that some file system takes for one.

    So are the temporary files of a `Writer`.
    """
    name = path.lower() if path.isascii() else _UNSEEN.sub("", path).lower()
    return (".git" in name or ".co" in name or "~1" in name) and _RESERVED.search(name) is not None


def why_self_starting(path: str) -> str | None:
    return next((reason for reason, pattern in _PATTERNS.items() if pattern.match(path)), None)
