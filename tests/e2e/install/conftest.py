"""An empty venv outside the checkout, and our wheel installed in it with no index."""

import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[3]


def repack(requirements, folder, extra=""):
    """Turn what the requirements have installed here back into wheels, so that the resolver needs no network."""
    for requirement in map(Requirement, requirements or ()):
        if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
            continue
        package = metadata.distribution(requirement.name)
        tag = package.read_text("WHEEL").partition("Tag: ")[2].split()[0]
        with zipfile.ZipFile(folder / f"{package.name.replace('-', '_')}-{package.version}-{tag}.whl", "w") as wheel:
            for file in package.files:
                if file.parts[0] != ".." and file.suffix != ".pyc":
                    wheel.write(file.locate(), file)
        repack(package.requires, folder)


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    wheels, venv = folder / "wheels", folder / "venv"
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", wheels], cwd=ROOT, check=True)
    [ours] = wheels.iterdir()
    [built] = (path for path in zipfile.Path(ours).iterdir() if path.name.endswith(".dist-info"))
    repack(metadata.PathDistribution(built).requires, wheels, extra="nats")
    (folder / "uv.toml").write_text(f'offline = true\nno-index = true\nfind-links = ["{wheels}"]\n')
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UV_CONFIG_FILE", str(folder / "uv.toml"))
        patch.setenv("PATH", f"{venv}/bin:{Path(sys.executable).parent}", prepend=":")
        patch.delenv("PYTHONPATH", raising=False)
        subprocess.run(["uv", "venv", "--python", sys.executable, venv], check=True)
        subprocess.run(["uv", "pip", "install", "--compile-bytecode", "--python", venv, ours], check=True)
        yield venv
