"""Files that only their owner can read."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from mcpledger.events.errors import LogUnavailable

_KEY_BYTES = 32


def make_private_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_private_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)


def key_file(path: Path) -> bytes:
    """The key at `path`, made on first use. Processes that start together all get the same one."""
    try:
        if not path.exists():
            make_private_folder(path.parent)
            with tempfile.NamedTemporaryFile(dir=path.parent) as draft, suppress(FileExistsError):
                draft.write(secrets.token_bytes(_KEY_BYTES))
                draft.flush()
                os.fsync(draft.fileno())
                os.link(draft.name, path)
        key = path.read_bytes()
    except OSError as error:
        raise LogUnavailable(f"cannot use the key {path}: {error.strerror}") from None
    if len(key) != _KEY_BYTES:
        raise LogUnavailable(f"the key {path} is damaged: it has {len(key)} bytes, not {_KEY_BYTES}")
    return key
