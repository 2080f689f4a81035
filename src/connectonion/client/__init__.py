"""The caller's side: find a host, keep one connection to it, and wait on calls with or without asyncio."""
