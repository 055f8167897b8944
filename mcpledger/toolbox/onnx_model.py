"""The embedding model of the extra `search`: a sentence transformer in ONNX form, with a cache on disk."""

import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
from blake3 import blake3

from mcpledger.events.errors import ConfigError

HUB_MODEL = "Xenova/all-MiniLM-L6-v2"
_MODEL_FILES = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model_quantized.onnx", "model.onnx")
_TOKENIZER_FILE = "tokenizer.json"
_TOKENS_MAX = 128
_CACHED_MAX = 50_000


class OnnxModel:
    """Turns texts into vectors, on one core. Every method blocks."""

    def __init__(self, model: Path, tokenizer: Path, cache: Path) -> None:
        # ONNX Runtime reports to its makers, unless this is set before it is imported.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime  # type: ignore[import-untyped]
        from tokenizers import Tokenizer, Truncation

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        try:
            self._tokenizer = Tokenizer.from_file(tokenizer).compile()
            self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        except Exception as error:
            raise ConfigError(f"the model in {tokenizer.parent} cannot be loaded: {error}") from error
        self._truncation = Truncation(_TOKENS_MAX)
        self._inputs = [node.name for node in self._session.get_inputs()]
        self._cache = cache
        self._identity = blake3(model.read_bytes()).update(tokenizer.read_bytes()).digest()

    def embed(self, texts: list[str]) -> list[Any]:
        """One text at a time, because a quantized model's output depends on the rest of a batch."""
        return [self._embed_one(text) for text in texts]

    def embed_cached(self, texts: list[str]) -> list[Any]:
        """As `embed`, but each vector is made once for all runs. A cache that cannot be used is skipped."""
        keys = [blake3(text.encode(), key=self._identity).digest() for text in texts]
        found: dict[bytes, bytes] = {}
        with suppress(sqlite3.Error), closing(self._open_cache()) as db:
            found |= db.execute(f"SELECT * FROM vectors WHERE key IN ({','.join('?' * len(keys))})", keys)
        missing = {key: text for key, text in zip(keys, texts, strict=True) if key not in found}
        if made := {key: self._embed_one(text).tobytes() for key, text in missing.items()}:
            found |= made
            with suppress(sqlite3.Error), closing(self._open_cache()) as db, db:
                db.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", made.items())
                oldest = f"(SELECT max(rowid) FROM vectors) - {_CACHED_MAX}"
                db.execute(f"DELETE FROM vectors WHERE rowid <= {oldest}")
        return [np.frombuffer(found[key], np.float32) for key in keys]

    def _open_cache(self) -> sqlite3.Connection:
        db = sqlite3.connect(self._cache, timeout=1)
        try:
            db.execute("CREATE TABLE IF NOT EXISTS vectors(key BLOB UNIQUE, vector BLOB)")
        except sqlite3.Error:
            db.close()
            raise
        return db

    def _embed_one(self, text: str) -> Any:
        encoding = self._tokenizer.encode(text, padding=None, truncation=self._truncation)
        ids = np.array([encoding.ids], dtype=np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        output = self._session.run(None, {name: inputs[name] for name in self._inputs})[0][0]
        # A vector for each token, unless the model pools them itself.
        return np.atleast_2d(output).mean(axis=0, dtype=np.float32)


def model_files(folder: Path | None) -> tuple[Path, Path]:
    """The model and its tokenizer, from a folder or else from the hub."""
    if folder is None:
        return _from_hub(_MODEL_FILES[0]), _from_hub(_TOKENIZER_FILE)
    model = next((folder / name for name in _MODEL_FILES if (folder / name).is_file()), None)
    if model is None or not (folder / _TOKENIZER_FILE).is_file():
        raise ConfigError(
            f"there is no embedding model in {folder}. "
            f"To fix: name a folder with {_TOKENIZER_FILE}, and model.onnx or onnx/model.onnx"
        )
    return model, folder / _TOKENIZER_FILE


def _from_hub(name: str) -> Path:
    """A file that was downloaded once is used without asking the hub again."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(HUB_MODEL, name)
    try:
        return Path(cached if isinstance(cached, str) else hf_hub_download(HUB_MODEL, name))
    except Exception as error:
        raise ConfigError(
            f"{HUB_MODEL} could not be downloaded from huggingface.co ({type(error).__name__}). "
            "To fix: allow that connection, or copy the model to a folder and name the folder"
        ) from error
