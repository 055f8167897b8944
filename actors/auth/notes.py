"""Sign-in metadata that is not secret, so it can be read without the key or the SDK."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from mcpledger.actors.auth.failures import AuthFailure
from mcpledger.events.text import clean_text
from mcpledger.store.files import make_private_folder, replacing


class FileNote:
    """An owner-only text file that is replaced whole. A missing one reads as empty."""

    def __init__(self, path: Path) -> None:
        self.path, self._last = path, ""

    def read(self) -> str:
        """Read the file. Raises `AuthFailure` if it exists but is unreadable, as when descriptors run out."""
        try:
            self._last = self.path.read_text("utf-8", errors="replace")
        except (FileNotFoundError, NotADirectoryError):
            self._last = ""
        except OSError as error:
            raise AuthFailure(f"{self.path} cannot be read: {error.strerror}", "unreachable") from None
        return self._last

    def read_or_last(self) -> str:
        """The current text, or the last readable one."""
        with suppress(AuthFailure):
            self.read()
        return self._last

    def write(self, text: str) -> None:
        try:
            if not text:
                self.path.unlink(missing_ok=True)
                return
            make_private_folder(self.path.parent)
            with replacing(self.path) as draft:
                draft.write_bytes(clean_text(text).encode())
        except OSError as error:
            raise AuthFailure(f"{self.path} cannot be written: {error.strerror}", "refused") from None


class MemoryNote:
    """A note that only one host sees."""

    _text = ""

    def read(self) -> str:
        return self._text

    read_or_last = read

    def write(self, text: str) -> None:
        self._text = text


Note = FileNote | MemoryNote


def name_for(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
