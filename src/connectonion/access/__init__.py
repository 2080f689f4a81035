"""What a caller may see and change: the secrets, the scopes, and the one classifier that every route asks."""
