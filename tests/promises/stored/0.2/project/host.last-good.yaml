version: 1
write: [uploads]
permissions:
  "Bash(ruff check *)": {allowed: true, sandbox: true}
roles:
  builder:
    extends: coder
    network: [mirror.example.com]
