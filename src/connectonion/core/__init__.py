"""Values that every layer shares: errors, calls and their results, text and URLs."""
