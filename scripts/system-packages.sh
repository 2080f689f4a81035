#!/usr/bin/env bash
# Usage: system-packages.sh PROGRAM[=DEBIAN_PACKAGE]...
# Installs the packages of the programs that are missing.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

missing=()
for wanted in "$@"; do
  command -v "${wanted%=*}" > /dev/null || missing+=("${wanted#*=}")
done
[ ${#missing[@]} -gt 0 ] || exit 0

if ! command -v apt-get > /dev/null; then
  echo "Install these with your package manager, then try again: ${missing[*]}" >&2
  exit 1
fi
# make may run this twice at once, and the second apt would fail instead of waiting.
exec 9< "$0"
flock 9
as_root=(env DEBIAN_FRONTEND=noninteractive)
[ "$(id -u)" = 0 ] || as_root=(sudo "${as_root[@]}")
echo "Installing: ${missing[*]}" >&2
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" apt-get install -y -qq --no-install-recommends "${missing[@]}" > /dev/null 9<&-
