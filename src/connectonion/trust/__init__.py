"""Who gets in: trust levels, known callers, invites and payments."""
