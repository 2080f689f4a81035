"""Calls that wait for a human: `desk` is the host's side, and `tray` the files that it shares with `co approvals`."""
