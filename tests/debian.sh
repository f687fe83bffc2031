#!/usr/bin/env bash
# tests/debian.sh PACKAGE...: installs the listed Debian packages that are missing, which requires root.
set -euo pipefail

missing_packages=()
for package in "$@"; do
  if [[ $(dpkg-query --show --showformat '${Status}' "$package" 2>/dev/null) != *" installed" ]]; then
    missing_packages+=("$package")
  fi
done
if ((${#missing_packages[@]})); then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing_packages[@]}" >/dev/null
fi
