"""A package index for pip to install from."""

import zipfile


def write_index(folder):
    """One wheel, `greet`, laid out so that a plain web server of this folder is an index."""
    (folder / "greet").mkdir()
    with zipfile.ZipFile(folder / "greet" / "greet-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greet.py", "WORD = 'hello'\n")
        wheel.writestr("greet-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: greet\nVersion: 1.0\n")
        wheel.writestr("greet-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("greet-1.0.dist-info/RECORD", "")
