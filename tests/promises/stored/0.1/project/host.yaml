# This host's settings. The whitelist applies to the next call, with no restart.
version: 1

# Who gets in: open, careful or strict.
trust: careful
port: 8000
name: box
secrets: [config/credentials.json]
pass_env: [KUBECONFIG]
limits: {call_seconds: 1h, request_bytes: 8MiB}
onboard: {payment: {amount: 2.50, currency: eur}}
browser: {sites: [shop.example]}
# relay_url: wss://relay.example.com
# model: claude-sonnet-4-5

# Paths that no shipped entry may read, beyond .co/, .env, ~/.ssh and their like.
# secrets: [config/credentials.json]

# Variables that the commands of your own entries get from the host's environment.
# pass_env: [KUBECONFIG]

# Drop the shipped list of read-only commands, and keep only the entries below.
# defaults: false

# What runs with no human in the loop. `co allow` and `co deny` edit this, and `co check` tries it.
permissions:
  "Bash(printf shared *)": {allowed: true, reason: "for everyone"}
  "Bash(printf hers)": {allowed: true, callers: ["alice"], expires: "2126-12-01T12:17:40.017000Z"}
  "Bash(sort *)": {allowed: true, any_args: true}
  "Bash(ps *)": {allowed: false}
  # "Bash(git fetch)": {allowed: true, reason: exactly these words}
  # "Bash(kubectl get *)": {allowed: true, reason: these words and any more}
  # "extract_data": {allowed: true, reason: a Python tool}
  # "Bash(ps *)": {allowed: false, reason: switch a shipped entry off}
