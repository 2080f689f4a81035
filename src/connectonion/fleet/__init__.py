"""One call on every host of a group."""
