"""Python tools: the built-in ones, and how any function becomes one."""
