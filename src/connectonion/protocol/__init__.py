"""The protocol, free of I/O: one implementation serves the clients, the host and the relay."""
