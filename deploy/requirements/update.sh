#!/usr/bin/env bash
# Pins the image's dependencies, with hashes. Needs uv. Pass --upgrade to move to the newest versions.
set -euo pipefail
cd "$(dirname "$0")/../.."

pin() {
  local name=$1
  shift
  uv pip compile --quiet --python-version 3.11 --python-platform linux --generate-hashes --no-annotate \
    --custom-compile-command deploy/requirements/update.sh --output-file "deploy/requirements/$name.txt" "$@"
}

pin server pyproject.toml "$@"
echo hatchling | pin build - "$@"
echo ale-py | pin examples - --no-deps "$@"  # it needs nothing that the server lacks
