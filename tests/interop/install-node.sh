#!/usr/bin/env bash
# Node 22, the reference servers, the TypeScript SDK and the conformance suite.
set -euo pipefail
packages=(
    @modelcontextprotocol/conformance@0.2.0-alpha.12
    @modelcontextprotocol/server-everything@2026.8.31
    @modelcontextprotocol/server-filesystem@2026.8.31
    @modelcontextprotocol/server-memory@2026.8.31
)
mkdir -p "$INTEROP_DIR"
export PATH="$INTEROP_DIR/node22/bin:$PATH"

if ! node -e 'process.exit(Number(parseInt(process.versions.node) < 22))' 2>/dev/null; then
    micromamba create --yes --quiet --prefix "$INTEROP_DIR/node22" --channel conda-forge nodejs=22
fi
if [ "$(cat "$INTEROP_DIR/npm.done" 2>/dev/null)" != "${packages[*]}" ]; then
    npm install --silent --no-package-lock --prefix "$INTEROP_DIR" "${packages[@]}"
    echo "${packages[*]}" > "$INTEROP_DIR/npm.done"
fi
