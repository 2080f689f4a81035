"""What is kept on disk, and the locked, atomic, versioned files that hold it."""
