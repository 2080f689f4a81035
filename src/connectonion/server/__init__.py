"""The host: it listens, lets callers in, and hands their calls to `dispatch`."""
