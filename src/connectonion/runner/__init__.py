"""Run what the gate permitted, with no shell: pipes, processes and the sandbox."""
