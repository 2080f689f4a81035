"""The built-in file tools, called in this process as a host calls them."""

from connectonion.access.scope import Scope
from connectonion.access.secrets import Secrets
from connectonion.tools.builtin import BUILT_IN
from connectonion.tools.results import Note


class Tools:
    """Each tool as a method that returns its text. `read` and `write` are the scope, relative to the project."""

    def __init__(self, root, read=None, write=(".",)):
        def real(paths):
            return tuple(str((root / path).resolve()) for path in paths)

        self.notes = ""  # the last call's stderr
        self.scope = Scope(Secrets(str(root), str(root / ".home")), read and real([*read, *write]), real(write))

    def __getattr__(self, name):
        def call(*args, **more):
            pieces = list(BUILT_IN[name].function(self.scope, *args, **more))
            self.notes = b"".join(piece for piece in pieces if isinstance(piece, Note)).decode()
            return b"".join(piece for piece in pieces if not isinstance(piece, Note)).decode()

        return call
