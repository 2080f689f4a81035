"""How `co` shows results: on the terminal, in files, or as JSON."""
