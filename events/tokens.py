"""How much of a model's context some text takes, without any model's tokenizer."""

from mcpledger.events.text import clean_text

BYTES_PER_TOKEN = 4


def estimate_tokens(text: str | bytes) -> int:
    size = len(clean_text(text).encode() if isinstance(text, str) else text)
    return -(-size // BYTES_PER_TOKEN)
