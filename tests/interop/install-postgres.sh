#!/usr/bin/env bash
# Debian's PostgreSQL. The tests start clusters of their own with its programs.
set -euo pipefail
if ! compgen -G '/usr/lib/postgresql/*/bin/initdb' > /dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends postgresql
fi
