"""The manual's examples, and a pytest to run them in."""

import re
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def run_pytest():
    """In the current folder. Returns what it printed."""
    options = ["-q", "-o", "trio_mode=true", "-p", "no:hypothesispytest"]
    return subprocess.run([sys.executable, "-m", "pytest", *options], capture_output=True, text=True).stdout
