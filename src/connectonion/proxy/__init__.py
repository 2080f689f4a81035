"""The only way out of a sandbox to the network."""
