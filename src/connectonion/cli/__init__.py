"""The `co` command: one module for each verb."""
