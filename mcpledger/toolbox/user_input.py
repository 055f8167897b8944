"""What a user can type: `@server:uri` to attach a resource, and `/mcp__server__prompt a "b c"`."""

import re
from collections.abc import Collection, Iterable, Sequence

from mcpledger.events.errors import ConfigError
from mcpledger.tools.content import Prompt

_COMMAND = re.compile(r"\s*/(mcp__\S+)(.*)", re.DOTALL)
# Not a shell's rules: prose has apostrophes and backslashes, and phones type curly quotes.
_WORD = re.compile(r"""(\S+?=)?(?:"([^"]*)"|“([^“”]*)”|'([^']*)')(?!\S)|(\S+)""")
_PUNCTUATION = ".,;:!?\"'”`"
_TRAILING_CHARS_MAX = 20  # Each costs a pass over the URI.


def mentions(text: str, servers: Iterable[str], listed: Collection[tuple[str, str]]) -> list[tuple[str, str]]:
    """Each server and URI once. Punctuation after a URI is the sentence's, unless the server lists it so."""
    names = "|".join(map(re.escape, sorted(servers, key=len, reverse=True)))
    found: dict[tuple[str, str], None] = {}
    for server, quoted, uri in (
        re.findall(rf'(?<![\w@])@({names}):(?:"([^"\n]+)"|(\S+))', text) if names else ()
    ):
        for _ in range(_TRAILING_CHARS_MAX):
            if uri and (server, uri) not in listed and _ends_in_punctuation(uri):
                uri = uri[:-1]
        if quoted or uri:
            found[server, quoted or uri] = None
    return list(found)


def _ends_in_punctuation(uri: str) -> bool:
    opening = {")": "(", "]": "[", ">": "<"}.get(uri[-1])
    return uri.count(uri[-1]) > uri.count(opening) if opening else uri[-1] in _PUNCTUATION


def command(text: str) -> tuple[str, list[str]] | None:
    """A prompt's name and the words after it."""
    found = _COMMAND.fullmatch(text)
    return (found[1], ["".join(parts) for parts in _WORD.findall(found[2])]) if found else None


def bind(prompt: Prompt, words: Sequence[str]) -> dict[str, str]:
    """Words are `name=value`, or fill the other arguments in order. The last takes all that are left."""
    names = [argument["name"] for argument in prompt.arguments]
    pairs = [word.partition("=") for word in words]
    values = {name: value for name, sign, value in pairs if sign and name in names}
    loose = ["".join(pair) for pair in pairs if not (pair[1] and pair[0] in names)]
    unfilled = [name for name in names if name not in values]
    if len(loose) > len(unfilled) > 0:
        loose[len(unfilled) - 1 :] = [" ".join(loose[len(unfilled) - 1 :])]
    values |= dict(zip(unfilled, loose, strict=False))
    missing = [
        argument["name"]
        for argument in prompt.arguments
        if argument.get("required") and argument["name"] not in values
    ]
    if missing or len(loose) > len(unfilled):
        problem = f"{missing[0]} is missing" if missing else "there are too many arguments"
        raise ConfigError(f"{problem}; use: {prompt.name} {usage(prompt)}".strip(), server=prompt.server)
    return values


def usage(prompt: Prompt) -> str:
    return " ".join(
        f"<{argument['name']}>" if argument.get("required") else f"[{argument['name']}]"
        for argument in prompt.arguments
    )
