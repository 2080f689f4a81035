"""What runs inside a spawner. It imports little, to start fast and stay small."""
