#!/usr/bin/env bash
# Chromium, for the tests that need a real browser.
set -euo pipefail
if ! command -v chromium > /dev/null; then
    apt-get -o DPkg::Lock::Timeout=300 -qq update
    DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 -qq install --yes --no-install-recommends chromium
fi
