"""What every layer shares: errors, calls and their results, text, URLs, and atomic, versioned files."""
