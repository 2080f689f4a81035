"""Drafts: a caller's own copy of the project, its checkpoints, and the review that brings its changes back."""
