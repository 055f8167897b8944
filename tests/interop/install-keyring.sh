#!/usr/bin/env bash
# A real Secret Service, and a private session bus to run it on.
set -euo pipefail
if ! command -v gnome-keyring-daemon > /dev/null || ! command -v dbus-run-session > /dev/null; then
    apt-get -o DPkg::Lock::Timeout=300 -qq update
    DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 -qq install --yes --no-install-recommends dbus-daemon gnome-keyring
fi
