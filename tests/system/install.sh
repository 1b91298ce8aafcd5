#!/usr/bin/env bash
# Installs the programs that the system tests use, if any is missing.
set -euo pipefail

packages=(
  e2fsprogs iproute2 nftables strace      # power cuts, partitions and injected errors
  buildah podman runc mmdebstrap          # the container image
  containernetworking-plugins golang-github-containernetworking-plugin-dnsname  # Compose's network
  bindfs fuse3                            # a directory that two machines share
  openssl                                 # the API server's signing key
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

# Installing these two packages would start their daemons, so their programs are only unpacked.
cache=${XDG_CACHE_HOME:-$HOME/.cache}/replaysvc
if [ ! -x "$cache/debian/usr/sbin/nginx" ] || [ ! -x "$cache/debian/usr/bin/promtool" ]; then
  downloads=$(mktemp -d)
  trap 'rm -rf "$downloads"' EXIT
  chown _apt "$downloads"
  apt-get update -qq
  (cd "$downloads" && apt-get download -qq nginx prometheus)
  # Later Debians have promtool in a package of its own.
  if [ -n "$(apt-cache search --names-only '^promtool$')" ]; then
    (cd "$downloads" && apt-get download -qq promtool)
  fi
  mkdir -p "$cache/debian"
  for package in "$downloads"/*.deb; do dpkg-deb --extract "$package" "$cache/debian"; done
fi

# Debian has no Kubernetes API server, and only an old Compose. tests/system/programs.py looks in this folder.
tools=$cache/tools
if [ ! -e "$tools/.installed" ]; then
  if command -v micromamba >/dev/null; then
    rm -rf "$tools"
    micromamba create --quiet --yes --prefix "$tools" --override-channels --channel conda-forge \
      docker-compose etcd kubernetes-client kubernetes-server
    touch "$tools/.installed"
  else
    echo "No micromamba, so the Compose and Kubernetes tests are skipped unless their programs are on PATH."
  fi
fi
