"""Drafts: a caller's own copy of the project, its checkpoints, and the review that brings its changes back.

A draft is a copy and not an overlay. On an overlay a folder cannot be renamed, a file that the owner saves by rename
shows stale, and there is no base to merge against.
"""
