"""`co rsh` on random lines of ssh's options. No call is made."""

import os
import random

import pytest

from connectonion.cli.commands import rsh
from connectonion.core.errors import UsageError

pytestmark = pytest.mark.fuzz
SCALE = int(os.environ.get("FUZZ_SCALE", 1))
IGNORED = ["-T", "-x", "-4", "-6", "-qC", "-Ta", "-l me", "-lme", "-p 22", "-p22", "-o A=b", "-oA=-n", "-xo A=b", "-q4"]
NO_STDIN = ["-n", "-Tn", "-nq", "-4n"]
REFUSED = ["-t", "-A", "-G", "-i key", "-L 1:a:2", "-Tt", "-N", "-s", "-J a", "-1"]
WORDS = ["ls", "-n", "-l", "--", "-t", "a b", "", "--url", "--help", "é", "'", "@all", "-4"]


@pytest.fixture
def parsed(monkeypatch):
    monkeypatch.setattr(rsh, "call_as_parsed", lambda args: (args.words, args.no_stdin, args.url))
    return rsh.run_rsh


def random_line(rng, options):
    """ssh takes its options before the host or after it. Returns the arguments, and the command among them."""
    cut, command = rng.randint(0, len(options)), ["run", *rng.choices(WORDS, k=rng.randrange(4))]
    before, after = " ".join(options[:cut]).split(), " ".join(options[cut:]).split()
    host, end = rng.choice(["box", "me@box", "a@b@box"]), rng.choice([[], ["--"]])
    return [*before, *([host, *after, *end] if after or rng.random() < 0.5 else [*end, host]), *command], command


def test_options_never_reach_the_command_and_its_words_are_never_options(parsed):
    rng = random.Random(1)
    for _ in range(1000 * SCALE):
        options = rng.choices(IGNORED + NO_STDIN, k=rng.randrange(4))
        argv, command = random_line(rng, options)
        assert parsed(argv) == (["--", "box", "--", " ".join(command)], bool({*options} & {*NO_STDIN}), None), argv


def test_any_other_option_is_refused(parsed):
    rng = random.Random(2)
    for _ in range(500 * SCALE):
        options = [*rng.choices(IGNORED, k=rng.randrange(3)), rng.choice(REFUSED)]
        with pytest.raises(UsageError, match="co ssh-config"):
            parsed(random_line(rng, rng.sample(options, len(options)))[0])
