"""The walls around a command: Landlock, and bubblewrap with its mounts, limits and proxy."""
