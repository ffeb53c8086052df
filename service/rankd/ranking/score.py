"""The score step: run the model on the candidates."""

import asyncio
from collections.abc import Callable
from time import perf_counter

import numpy as np

from rankd.ranking.candidates import CandidateList
from rankd.ranking.model import CHUNK, ServedModel
from rankd.ranking.trace import Trace

_MAX_ATTENTION_PAIRS = 64_000  # candidates times history entries in one run; with more, attention waits for memory


async def score(candidates: CandidateList, model: ServedModel, on_score: Callable[[Trace], None]) -> CandidateList:
    """Give each candidate its heads and its ranking score, and report the work to `on_score`."""
    if not candidates.keys:
        candidates.heads = np.zeros((0, len(model.schema.heads)), np.float32)
        candidates.scores = np.zeros(0, np.float32)
        return candidates
    # These two turns of the loop let a group of requests run their networks in a row, while the weights are in the
    # processor's cache.
    await asyncio.sleep(0)
    start = perf_counter()
    await _predict_in_chunks(candidates, model)
    seconds = *candidates.fetch_seconds, perf_counter() - start
    await asyncio.sleep(0)
    on_score(Trace.of(candidates, model, seconds))
    return candidates


async def _predict_in_chunks(candidates: CandidateList, model: ServedModel) -> None:
    """A small request runs on the event loop. A large one runs on a thread, so that small ones are not held up."""
    count, size, predict = len(candidates.keys), _chunk_size(candidates, model), model.bundle.predict
    heads, scores = [], []
    for start in range(0, count, size):
        left = count - start
        # Kernels for a single row round differently, so a lone candidate is scored as a pair with itself.
        inputs = candidates.network_inputs(model, slice(start, start + size) if left > 1 else [start, start])
        prediction = await asyncio.to_thread(predict, inputs) if count > CHUNK else predict(inputs)
        heads.append(prediction.heads[0, :left])
        scores.append(prediction.scores[0, :left])
    candidates.heads = heads[0] if len(heads) == 1 else np.concatenate(heads)
    candidates.scores = scores[0] if len(scores) == 1 else np.concatenate(scores)


def _chunk_size(candidates: CandidateList, model: ServedModel) -> int:
    entries = sum(map(len, candidates.histories))
    if entries and "attention" in model.bundle.manifest.explains:
        return min(CHUNK, _MAX_ATTENTION_PAIRS // entries)
    return CHUNK
