"""The relay: joins clients to hosts that dialled out to it, and can read nothing that they seal."""
