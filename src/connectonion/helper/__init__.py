"""The helper processes that start commands, and the sockets to them. What runs inside one imports little."""
