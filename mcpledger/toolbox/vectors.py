"""Search by meaning: a vector for each tool, made in the background, and their similarity to a query."""

import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import trio
from numpy.typing import NDArray

from mcpledger.actors.transports.channel import name_failure
from mcpledger.events.errors import ConfigError
from mcpledger.events.kinds.gates import ConfigWarning
from mcpledger.events.text import clean_text
from mcpledger.host.options import Embed
from mcpledger.host.registry import Registry
from mcpledger.host.runtime import Runtime
from mcpledger.store.clock import off_loop
from mcpledger.toolbox.onnx_model import OnnxModel, model_files
from mcpledger.toolbox.search import TEXT_CHARS_MAX, summary_of
from mcpledger.tools.functions import call_function
from mcpledger.tools.values import Tool

Matrix = NDArray[np.float32]

_BATCH = 32
_WAIT_S = 20  # For vectors that are being made. Once that has run out, no search waits until they are done.
_QUERY_S, _BATCH_S = 10, 120
_RETRY_S, _RETRY_MAX_S = 30, 3_600
_SPARE_MAX = 2_000  # Vectors of tools that have gone, and may return with their server.
# Models differ in how similar they find unrelated texts, from 0 to 0.8. These measure that.
_UNRELATED = ["bake sourdough bread", "rotate the server's logs", "violin lessons", "quarterly tax return"]
_logger = logging.getLogger("mcpledger.search")


class Vectors:
    """Keeps a vector for each tool on offer. `run` makes them, and a failure leaves search to keywords."""

    def __init__(self, runtime: Runtime, registry: Registry, embed: Embed) -> None:
        self._runtime, self._registry, self._embed = runtime, registry, embed
        self._model: OnnxModel | None = None
        self._threads = trio.CapacityLimiter(8)
        self._by_definition: dict[tuple[str, str], Matrix] = {}
        self._keys: list[tuple[str, str]] = []  # The name and digest of each row of the matrix.
        self._rows: dict[str, int] = {}
        self._matrix: Matrix = np.zeros((0, 0), np.float32)
        self._baseline = self._queries_resume = 0.0
        self._dimensions = 0
        self._version = -1
        self._is_worth_waiting = True
        self._progress = trio.lowlevel.ParkingLot()
        self._last_warning = ""

    @property
    def is_current(self) -> bool:
        return self._version == self._runtime.journal.view.version

    async def run(self) -> None:
        journal, retry_s = self._runtime.journal, _RETRY_S
        while True:
            while self.is_current:
                await journal.changed.park()
            version = journal.view.version
            try:
                await self._update([*self._registry.view.offered(), *self._registry.sign_in_tool.offered()])
            except Exception as error:
                await self._stop_waiting(f"embedding the tools failed: {_describe(error)}")
                await trio.sleep(retry_s)
                retry_s = min(2 * retry_s, _RETRY_MAX_S)
            else:
                self._version, self._is_worth_waiting, retry_s = version, True, _RETRY_S
                self._progress.unpark_all()

    async def similarities(self, query: str) -> Mapping[str, float]:
        """By tool name, the closest first: 0 is unrelated and 1 the same. Empty if vectors cannot be had."""
        with self._runtime.while_open(""), trio.move_on_after(_WAIT_S) as waiting:
            while self._is_worth_waiting and not self.is_current:
                await self._progress.park()
        if waiting.cancelled_caught:
            await self._stop_waiting("the tools' vectors are still being made")
        if not (self.is_current and self._keys and trio.current_time() >= self._queries_resume):
            return {}
        keys, rows, matrix = self._keys, self._rows, self._matrix
        try:
            (vector,) = await self._vectors([query[:TEXT_CHARS_MAX]], is_query=True)
        except Exception as error:
            self._queries_resume = trio.current_time() + _RETRY_S
            # An error's text could quote the query, which stays out of the log.
            await self._warn(f"embedding a query failed with {type(error).__name__}", error)
            return {}
        self._last_warning = ""
        # `@` would wake a pool of BLAS threads, which costs more than this product on a busy machine.
        cosines = await off_loop(lambda: np.einsum("ij,j->i", matrix, vector))
        return _Similarities(keys, rows, (cosines - self._baseline) / (1 - self._baseline))

    async def _update(self, tools: list[Tool]) -> None:
        if not self._dimensions:
            await self._prepare()
        wanted, known = {(tool.name, tool.digest): tool for tool in tools}, self._by_definition
        missing = [key for key in wanted if key not in known]
        for start in range(0, len(missing), _BATCH):
            batch = missing[start : start + _BATCH]
            vectors = await self._vectors([summary_of(wanted[key]) for key in batch])
            known.update(zip(batch, vectors, strict=True))
        if len(known) > len(wanted) + _SPARE_MAX:
            self._by_definition = {key: known[key] for key in wanted}
        if (keys := list(wanted)) != self._keys:
            self._keys, self._matrix = keys, await off_loop(lambda: np.array([known[key] for key in keys]))
            self._rows = {name: row for row, (name, _) in enumerate(keys)}

    async def _prepare(self) -> None:
        if not callable(self._embed):
            folder = self._embed if isinstance(self._embed, Path) else None
            files = await trio.to_thread.run_sync(model_files, folder, abandon_on_cancel=True)
            cache = self._runtime.plan.locations.state / "vectors.db"
            self._model = await off_loop(partial(OnnxModel, *files, cache))
        unrelated = await self._vectors(list(_UNRELATED))
        pairs = (unrelated @ unrelated.T)[np.triu_indices(len(unrelated), 1)]
        self._baseline, self._dimensions = float(np.clip(pairs.mean(), 0, 0.9)), unrelated.shape[1]

    async def _vectors(self, texts: list[str], *, is_query: bool = False) -> Matrix:
        """A vector of length 1 for each text."""
        texts = list(map(clean_text, texts))
        embed: Callable[[], Awaitable[Any]]
        if callable(self._embed):
            embed = partial(call_function, partial(self._embed, texts), self._threads)
        else:  # Its thread is never abandoned, because Python may abort if it exits during an inference.
            assert self._model is not None
            embed = partial(
                off_loop, partial(self._model.embed if is_query else self._model.embed_cached, texts)
            )
        with trio.move_on_after(seconds := _QUERY_S if is_query else _BATCH_S):
            return _normalized(await embed(), len(texts), self._dimensions)
        raise TimeoutError(f"no answer after {seconds} s")

    async def _stop_waiting(self, reason: str) -> None:
        self._is_worth_waiting = False
        await self._warn(reason)
        self._progress.unpark_all()

    async def _warn(self, reason: str, error: Exception | None = None) -> None:
        warning = self._runtime.loggable(f"tool search uses keywords alone for now, because {reason}")
        if warning != self._last_warning:
            self._last_warning = warning
            await self._runtime.record("", ConfigWarning(warning))
            _logger.warning("%s", warning, exc_info=error)


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, ConfigError) else name_failure(error)


def _normalized(vectors: Any, count: int, dimensions: int) -> Matrix:
    matrix = np.array(list(vectors), np.float32)
    is_shaped = matrix.ndim == 2 and matrix.shape == (count, dimensions or matrix.shape[1]) and matrix.size
    if not is_shaped or not np.isfinite(matrix).all():
        raise ConfigError("embed= must return a vector of finite numbers for each text, all of one length")
    matrix /= np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-12)
    return matrix


class _Similarities(Mapping[str, float]):
    """Scores by tool name, the highest first. A search reads few of them, so none is copied."""

    def __init__(self, keys: list[tuple[str, str]], rows: Mapping[str, int], scores: Matrix) -> None:
        self._keys, self._rows, self._scores = keys, rows, scores

    def __getitem__(self, name: str) -> float:
        return float(self._scores[self._rows[name]])

    def __iter__(self) -> Iterator[str]:
        return (self._keys[row][0] for row in np.argsort(-self._scores))

    def __len__(self) -> int:
        return len(self._keys)
