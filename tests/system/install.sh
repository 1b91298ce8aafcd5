#!/usr/bin/env bash
# Installs the Debian packages that the system tests use, if any is missing.
set -euo pipefail

packages=(
  e2fsprogs iproute2 nftables strace      # power cuts, partitions and injected errors
  buildah podman runc mmdebstrap          # the container image
  golang-github-containernetworking-plugin-dnsname
  chromium                                # the web page
)

if ! command -v apt-get >/dev/null || [ "$(id -u)" != 0 ]; then
  echo "Not root on Debian, so nothing is installed. Tests that lack a program are skipped."
  exit 0
fi
missing=()
for package in "${packages[@]}"; do
  [ "$(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
done
if [ ${#missing[@]} -gt 0 ]; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
fi
