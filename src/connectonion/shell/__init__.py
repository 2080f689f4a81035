"""The subset of bash that a host understands, with bash's meaning and no shell behind it."""
