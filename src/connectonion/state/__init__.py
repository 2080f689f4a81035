"""What a project and its user keep on disk: saved remotes, running hosts, waiting approvals and named jobs."""
