"""Ready-made tools for an `Agent`, under the import paths that scripts for upstream use."""

from connectonion.tools.builtin import ask_user, bash, glob, grep, read_file

__all__ = ["ask_user", "bash", "glob", "grep", "read_file"]
