#!/usr/bin/env bash
# A certified OpenID provider to sign in at, and the driver for Chromium. Runs after install-node.sh.
set -euo pipefail
packages=(oidc-provider@9.16.1 playwright-core@1.66.1)
folder="$INTEROP_DIR/oidc"
export PATH="$INTEROP_DIR/node22/bin:$PATH"

if [ "$(cat "$folder/npm.done" 2>/dev/null)" != "${packages[*]}" ]; then
    mkdir -p "$folder"
    npm install --silent --no-package-lock --prefix "$folder" "${packages[@]}"
    echo "${packages[*]}" > "$folder/npm.done"
fi
