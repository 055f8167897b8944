"""Keyed digests, and the removal of known secrets from text."""

import json
import re
from collections.abc import Iterable
from urllib.parse import quote

from blake3 import blake3

from mcpledger.events.specs import Handle

SECRET_CHARS_MIN = 8  # Shorter values would match ordinary text.
_REVISION = re.compile(r"20\d\d-\d\d-\d\d")
_PROTOCOL_WORDS = (
    "resources.listChanged resources.subscribe completions extensions experimental.claude/channel "
    "elicitation/create sampling/createMessage roots/list insufficient_scope"
)
_FINGERPRINT = re.compile(r"\[secret:[0-9a-f]{12}\]")


class Digester:
    """Digests that nobody without the key can test a guess against."""

    def __init__(self, key: bytes) -> None:
        self._key = blake3(key).digest()

    def digest(self, data: bytes) -> str:
        # Every result is digested, and hashlib's functions would take longer than decoding it does.
        return blake3(data, key=self._key).hexdigest(8)

    def handle(self, data: bytes) -> Handle:
        return Handle(len(data), self.digest(data))

    def fingerprint(self, secret: str) -> str:
        return f"[secret:{self.digest(secret.encode(errors='replace'))[:12]}]"


class Redactor:
    """Replaces known secrets with their fingerprints, and can put them back."""

    def __init__(self, digester: Digester) -> None:
        self._digester = digester
        self._fingerprints: dict[str, str] = {}
        self._secrets: dict[str, str] = {}
        self._pattern: re.Pattern[str] | None = None

    def learn(self, secrets: Iterable[str]) -> None:
        for secret in secrets:
            for form in _forms(secret):
                if form not in self._fingerprints and not _is_protocol(form):
                    fingerprint = self._fingerprints[form] = self._digester.fingerprint(form)
                    self._secrets[fingerprint] = form
                    self._pattern = None

    def redact(self, text: str) -> str:
        if not self._fingerprints:
            return text
        return self._compiled().sub(lambda found: self._fingerprints[found[0]], text)

    def restore(self, text: str) -> str:
        """Undo `redact`: a schema may well hold a word that is also some variable's value."""
        return _FINGERPRINT.sub(lambda found: self._secrets.get(found[0], found[0]), text)

    def split(self, text: str) -> tuple[str, str]:
        """Redact a stream's text so far. The second part may begin a secret: offer it again with more."""
        cut = len(text)
        for secret in self._fingerprints:
            start = text.find(secret[0], max(0, len(text) - len(secret) + 1), cut)
            while start >= 0 and not secret.startswith(text[start:]):
                start = text.find(secret[0], start + 1, cut)
            if start >= 0:
                cut = start
        if cut < len(text):
            for found in self._compiled().finditer(text):
                if found.start() < cut < found.end():
                    cut = found.start()
        return self.redact(text[:cut]), text[cut:]

    def _compiled(self) -> re.Pattern[str]:
        if self._pattern is None:
            longest_first = sorted(self._fingerprints, key=len, reverse=True)
            self._pattern = re.compile("|".join(map(re.escape, longest_first)))
        return self._pattern


def _is_protocol(text: str) -> bool:
    """A header may name a revision, and a folder may be called "resources". The machine needs those."""
    return text in _PROTOCOL_WORDS or bool(_REVISION.fullmatch(text))


def _forms(secret: str) -> set[str]:
    """A secret as servers echo it: bare, inside JSON or a URL, without its scheme, or line by line."""
    parts = {secret, *secret.splitlines(), re.sub(r"(?i)^(bearer|basic|token) +", "", secret)}
    parts.update(re.findall(r"=([^;,\s]+)", secret))  # Of a cookie or a connection string.
    return {
        form
        for part in parts
        if len(part) >= SECRET_CHARS_MIN
        for form in (
            part,
            json.dumps(part)[1:-1],
            json.dumps(part)[1:-1].replace("/", "\\/"),
            json.dumps(part, ensure_ascii=False)[1:-1],
            quote(part, safe="", errors="replace"),
        )
    }
