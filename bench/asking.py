"""A turn of the host's agent, with a scripted model that answers at once. So what is timed is all that we add."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from bench.contenders import CO, SHARING, UNAME
from bench.measure import Figure, output_of, timed
from bench.verbs import row
from support.hosts import Host
from support.models import OPENAI, ModelServer, plan, results, run


def asking(folder: Path, master: list[str]) -> Iterator[Figure]:
    """Each turn asks the model twice, runs `uname` in between, and stores the conversation."""
    home, prompt = folder / "asking-home", plan(run("uname"))
    with (
        ModelServer() as model,
        Host(folder / "asking", home, yaml=f"model: {OPENAI}\n", env=model.environment) as host,
    ):
        command = [CO, "ask", "--url", host.url, host.address, prompt]
        ours = timed(lambda: results(output_of(command, host.env | SHARING))[0].strip(), UNAME.strip())
        theirs = timed(lambda: output_of([*master, "uname"]), UNAME)
        yield from row("A turn of `co ask` that runs `uname`, with an instant model", ours, theirs, None, 20)
    shutil.rmtree(home / ".co" / "share")
