"""The guards for git."""
