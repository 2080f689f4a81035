"""The `co` command."""
