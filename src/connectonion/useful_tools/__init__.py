"""Ready-made tools for an `Agent`, under the import paths that scripts for upstream use."""
