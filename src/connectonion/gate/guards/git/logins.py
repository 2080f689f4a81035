"""Keep the logins in git's settings and reflogs out of what its commands print."""

import os
import re
from collections.abc import Iterator, Sequence

from connectonion.access.git_settings import Setting, SettingsError, parse_settings
from connectonion.access.history import files_with_logins
from connectonion.access.secrets import SecretError
from connectonion.core.masking import mask
from connectonion.gate.guards.git.checkout import Checkout
from connectonion.gate.guards.git.repository import owners_files
from connectonion.gate.guards.syntax import Arguments

_FORMATS = ("--format", "--pretty", "--oneline")
_NAMES_A_REMOTE = re.compile(r"branch\..*\.(?:remote|pushremote)|remote\.pushdefault")  # or gives a URL in its place


def masking_logins(settings: list[Setting], verb: str, words: Sequence[str]) -> dict[str, str]:
    """Variables under which git prints `***` for the login in a URL. As options, they would show the login in `ps`."""
    changes = []
    if verb != "config":
        changes = [(each.name, mask(each.value)) for each in settings if "://" in each.value and _is_a_login(each)]
    if verb == "remote":  # `git remote show` takes a name that it does not know for a URL
        urls = {each.value for each in settings if each.section == "remote" and each.key in ("url", "pushurl")}
        changes += [rule for url in sorted({*urls, *words}) for rule in _rules_that_mask(url, settings)]
    env = {"GIT_CONFIG_COUNT": str(len(changes))} if changes else {}
    for number, (name, value) in enumerate(changes):
        env[f"GIT_CONFIG_KEY_{number}"], env[f"GIT_CONFIG_VALUE_{number}"] = name, value
    return env


def _is_a_login(setting: Setting) -> bool:
    return bool(_NAMES_A_REMOTE.fullmatch(setting.name)) and setting.holds_login


def _rules_that_mask(url: str, settings: list[Setting]) -> Iterator[tuple[str, str]]:
    """`insteadOf` rules for a whole URL. git takes the longest rule that matches, so they outrank the owner's."""
    for key in ("insteadof", "pushinsteadof"):
        rules = [each for each in settings if (each.section, each.key) == ("url", key) and url.startswith(each.value)]
        rules.sort(key=lambda rule: -len(rule.value))
        results = [f"{rule.subsection}{url[len(rule.value) :]}" for rule in rules] + [url] * (key == "insteadof")
        if any(mask(result) != result for result in results):
            if any(rule.value == url and mask(result) != result for rule, result in zip(rules, results, strict=False)):
                raise SecretError(
                    "an `insteadOf` setting puts a login into a remote's URL, and secrets stay on the host"
                )
            yield f"url.{mask(results[0])}.{key}", url


def check_remote_files(checkout: Checkout) -> None:
    """Refuse where a remote with a login is defined in git's oldest way, by a file of its own."""
    if repository := checkout.repository:
        folders = (f"{repository.common_dir}/remotes/", f"{repository.common_dir}/branches/")
        if any(path.startswith(folders) for path in files_with_logins(repository)):
            raise SecretError("a file in `.git/remotes` or `.git/branches` holds a login, and secrets stay on the host")


def check_reflogs(checkout: Checkout, arguments: Arguments) -> None:
    """Refuse to show or search a reflog's messages if one holds a login, as it does after `git pull URL`."""
    if not (arguments.has("--walk-reflogs") and checkout.repository):
        return
    formats = [use.values[-1] if use.values else "" for use in arguments.options if use.option.name in _FORMATS]
    has_own_format = bool(formats) and all("%" in text and "gs" not in text for text in formats)
    if has_own_format and not arguments.has("--grep-reflog", "--grep"):
        return
    if any("/logs/" in path or "/reftable/" in path for path in files_with_logins(checkout.repository)):
        raise SecretError("a message in the reflog holds a login; leave the messages out, with --format='%h %gd %s'")


def check_config(checkout: Checkout, arguments: Arguments) -> None:
    """Refuse `git config` where it would print a login, or a setting from a file that the caller may not read."""
    request, repository = checkout.request, checkout.repository
    wanted = [key.lower() for key in arguments.operands[:1]]
    always_read = owners_files(request.secrets.home, request.executable)
    for setting in (*checkout.settings, *_in_named_files(checkout, arguments)):
        if not arguments.has("--list") and setting.name.lower() not in wanted:
            continue
        if mask(setting.name) != setting.name if arguments.has("--name-only") else setting.holds_login:
            hint = "; `git remote -v` shows the rest" if setting.section == "remote" else ""
            raise SecretError(f"a `{setting.section}` setting holds a login, and secrets stay on the host{hint}")
        if setting.origin not in always_read and not arguments.has("--name-only"):
            folder, name = os.path.split(os.path.realpath(setting.origin))
            if not (repository and folder in repository[1:] and name in ("config", "config.worktree")):
                request.reads(setting.origin)  # a repository's settings can include any file


def _in_named_files(checkout: Checkout, arguments: Arguments) -> Iterator[Setting]:
    for name in arguments.values("--file"):
        try:
            yield from parse_settings(checkout.request.contents(name) or "", name)
        except SettingsError:
            continue  # git will say so itself
