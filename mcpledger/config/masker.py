"""Finds the secrets in an entry, and gives the entry as the log may hold it."""

import re
from urllib.parse import unquote

from mcpledger.config.variables import REFERENCE
from mcpledger.events.redaction import Digester

_CREDENTIAL_WORDS = "TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|KEY|AUTH|COOKIE|PAT|DSN|CREDENTIALS?"
_CREDENTIAL_VARIABLE = re.compile(rf"(?!GIT_CONFIG_KEY_\d+$)(?:.*_)?(?:{_CREDENTIAL_WORDS})(?:_.*)?", re.I)
# Wider than the above, for flags and keys: apiKey, --access-token, X-Api-Key, Authorization.
_NAME = (
    r"(?:token|secret|password|passwd|passphrase|pwd|key|auth|authorization|cookie|credentials?|dsn"
    r"|assertion|\bpat|\bpass)"
)
_SECRET_FLAG = re.compile(rf"--?[\w-]*{_NAME}", re.I)
_SCHEME = r"(?:(?:bearer|basic|token) +)?+"
_HELD = "\0"  # Stands for a variable while patterns are matched. No entry holds it.

_KNOWN_SHAPES = (
    r"(?:[spr]k|gh[pousr]|github_pat|glpat|glsa|xox[a-z]|xapp|sbp|sb_secret|hf|ntn|lin_api|figd|tvly|pplx|gsk"
    r"|xai|r8|dop_v1|shpat|sntry[su]|whsec|dckr_pat)[-_][\w-]{16,}"
    r"|(?:eyJ|AIza|ATATT|ya29\.|SG\.|hvs\.|pypi-Ag)[\w.=+/-]{20,}"
    r"|A[KS]IA[A-Z\d]{16}"
    r"|\d{8,10}:AA[\w-]{30,}"
    r"|[\da-fA-F]{8}(?:-[\da-fA-F]{4}){3}-[\da-fA-F]{12}"  # Many services' keys are UUIDs.
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.*)"
)

# In each pattern, the last group that matched is the secret.
_IN_URL = re.compile(
    r"(?<=://)[^/?#\s:]*+:([^/?#\s]+)(?=@)"  # A password.
    r"|(?<=://)([^/?#\s:@]{16,})(?=:?@)"  # A token in place of the user.
    r"|(?<=[?&#])[^=&#?\s]++=([^&#\s]+)"
    r"|(?<=[/?])(?=[\w=~-]*\d)(?=[\w=~-]*[A-Za-z])([\w=~-]{20,})(?=[/?#]|$)"  # A token as a path segment.
)
_IN_TEXT = re.compile(
    rf"""{_NAME}["']?\s*(?:=|:(?!//))\s*{_SCHEME}(?:"([^"]+)"|'([^']+)'|([^\s;"']+))"""
    rf"|(?<!\S)--?[\w-]*{_NAME} +([^\s-]\S*)"
    r"|\bbearer +(\S+)"
    rf"|(?<![\w/\\.-])((?-i:{_KNOWN_SHAPES}))"
    r"|:([^\s:]+)(?=@(?:tcp|unix)\()"  # Go's connection strings.
    r"|(?:^|=)(?=[a-z_-]*\d)(?=[\w-]*[a-z\d]{16})([\w-]{24,})$",
    re.I,
)
# A long word that is no absolute path, scoped package or digest of an image.
_LONG_WORD = re.compile(r"(?<![\w/\\.@~+-])(?<!sha256:)[\w+][\w+/.-]{19,}+={0,2}")
_SYLLABLE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")
_URL = re.compile(r"://[^\s\"']+")
_WHOLE = re.compile(rf"^{_SCHEME}(.+)", re.I | re.S)


def is_credential_variable(name: str) -> bool:
    return bool(_CREDENTIAL_VARIABLE.fullmatch(name))


def is_credential_name(name: str) -> bool:
    return is_credential_variable(name) or bool(re.search(rf"{_NAME}$", name, re.I))


class Masker:
    """Replaces literal secrets with fingerprints, leaves variables as written, and collects what it hid."""

    def __init__(self, digester: Digester) -> None:
        self._digester = digester
        self.secrets: list[str] = []

    def value(self, text: str) -> str:
        """Of a header or an environment variable, where any literal counts as secret."""
        self.argument(text)  # A server may echo just the password of a connection string.
        return self._around_variables(text, is_secret=True)

    def argument(self, text: str) -> str:
        return self._around_variables(text, is_secret=False)

    def arguments(self, args: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(
            self.value(arg) if _SECRET_FLAG.fullmatch(before) and arg[:1] != "-" else self.argument(arg)
            for before, arg in zip(("", *args), args, strict=False)
        )

    def url(self, text: str) -> str:
        """A variable may stand for the scheme and host, and what follows it is still a URL."""
        has_scheme = "://" in REFERENCE.sub(_HELD, text)
        return self.argument(text) if has_scheme else self.argument(f"://{text}")[3:]

    def _around_variables(self, text: str, *, is_secret: bool) -> str:
        references = (self._reference(found) for found in REFERENCE.finditer(text))
        held = REFERENCE.sub(_HELD, text)
        spans = _spans(_WHOLE, held) if is_secret else _credential_spans(held)
        masked, done = "", 0
        for start, end in sorted(spans):
            if end > done:
                start = max(start, done)
                masked += held[done:start] + _HELD.join(map(self._hide, held[start:end].split(_HELD)))
                done = end
        return re.sub(_HELD, lambda _: next(references), masked + held[done:])

    def _reference(self, found: re.Match[str]) -> str:
        return f"${{{found['name']}:-{self.value(found['default'])}}}" if found["default"] else found[0]

    def _hide(self, literal: str) -> str:
        if not any(map(str.isalnum, literal)):
            return literal
        self.secrets += (literal, unquote(literal))
        return self._digester.fingerprint(literal)


def _credential_spans(text: str) -> list[tuple[int, int]]:
    """Inside a URL only a URL's own patterns count: `https://auth:8080` holds no secret."""
    in_urls = [span for url in _URL.finditer(text) for span in _spans(_IN_URL, text, *url.span())]
    rest = _URL.sub(lambda url: "://".ljust(len(url[0]), "/"), text)
    random = [word.span() for word in _LONG_WORD.finditer(rest) if _looks_random(word[0])]
    return in_urls + random + _spans(_IN_TEXT, rest)


def _looks_random(word: str) -> bool:
    """Random text changes between digits, capitals and small letters every few characters. Names do not."""
    runs = [run for run in re.split(r"[\W_]+", word) if run]
    changes = sum(len(_SYLLABLE.findall(run)) - 1 for run in runs)
    is_unbroken = len(runs) == 1 and (word.islower() or word.isupper())  # Then only digits make changes.
    return changes >= (2 if is_unbroken else max(5, sum(map(len, runs)) / 5))


def _spans(pattern: re.Pattern[str], text: str, *within: int) -> list[tuple[int, int]]:
    return [found.span(found.lastindex or 0) for found in pattern.finditer(text, *within)]
