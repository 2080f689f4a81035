"""The whitelist: decide whether a call may run, and hand the runner exactly what was checked."""
