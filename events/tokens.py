"""How much of a model's context some text takes, without any model's tokenizer."""

BYTES_PER_TOKEN = 4


def estimate_tokens(text: str | bytes) -> int:
    size = len(text.encode(errors="replace") if isinstance(text, str) else text)
    return -(-size // BYTES_PER_TOKEN)
