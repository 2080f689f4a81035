version: 1
read: [., /var/log/app]
write: [uploads]
network: [mirror.example.com, "*.example.org:443"]
permissions:
  "Bash(ruff check *)": {allowed: true, sandbox: true}
  "Bash(top)": {allowed: true, tty: true}
  "Bash(git log * --patch)": false
roles:
  contractor:
    defaults: false
    read: [docs]
    permissions: ["Bash(tail *)"]
  builder:
    extends: coder
    write: [build]
    network: true
limits:
  jobs_per_caller: 8
  job_keep_seconds: 1d
  job_output_bytes: 1MiB
  sandbox_processes: 100
  sandbox_memory_bytes: 2GiB
  sandbox_tmp_bytes: 1GiB
