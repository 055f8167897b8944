"""Runs every benchmark, or those named: python -m benchmarks [calls soak ...]"""

import subprocess
import sys
from pathlib import Path

_NOT_BENCHMARKS = {"common", "echo_server", "peers"}

found = sorted(path.stem for path in Path(__file__).parent.glob("[a-z]*.py"))
failed = []
for name in sys.argv[1:] or [name for name in found if name not in _NOT_BENCHMARKS]:
    print(f"\n## {name}", flush=True)
    # A process each, so that none is measured in another's memory.
    if subprocess.run([sys.executable, "-c", f"from benchmarks.{name} import main; main()"]).returncode:
        failed.append(name)
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
