"""Who ran what: a log of JSON lines in `.co/audit/`, written by the host and read by `co log`."""
