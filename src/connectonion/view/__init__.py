"""What one scope sees, as the kernel enforces it: the mounts that bubblewrap makes, and the masks over secrets."""
