#!/usr/bin/env bash
# Every Python that is supported, each with the product's dependencies. One level down, so none is on PATH.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
wanted=$(cksum < "$root/pyproject.toml")

for version in 3.11 3.12 3.13; do
    prefix="$INTEROP_DIR/pythons/$version"
    if [ ! -x "$prefix/bin/python" ]; then
        micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge "python=$version" pip
    fi
    if [ "$(cat "$prefix/done" 2>/dev/null)" != "$wanted" ]; then
        "$prefix/bin/python" -m pip install --quiet --no-compile --root-user-action ignore --editable "$root"
        echo "$wanted" > "$prefix/done"
    fi
done
