"""The way of a rank request, from top to bottom: assign, fetch, score, arrange, log, reply.

HTTP and `rankd.Ranker` both come here through `Engine.rank`. `rankd score` reads point-in-time samples in place of the
store, and then calls the same `Bundle.predict` as the score step.

Each step is a function in the file of its name. It takes the request's `CandidateList`, fills in its own part, and
hands the list on. A step is given the parts of the worker that it needs, and never calls another step or the engine.

To add a step, write such a function and call it in `run_pipeline`:

- A filter goes between `fetch` and `score`, where the candidates' features are known and none has been scored yet. It
  must shorten every field that has an entry for each candidate, and apply without a model too.
- A rule about the order, such as diversity or pinning, goes inside `arrange`, before the list is cut to `top_k`. Then
  `explain` and `log` see what was really served.
"""

from collections.abc import Callable

from rankd.ranking.arrange import arrange, arrange_unscored
from rankd.ranking.assign import assign
from rankd.ranking.explain import explain
from rankd.ranking.fetch import fetch
from rankd.ranking.live_counters import LiveCounters
from rankd.ranking.live_models import LiveModels
from rankd.ranking.log import RankingLogger, log
from rankd.ranking.messages import Ranking, RankRequest
from rankd.ranking.reply import reply
from rankd.ranking.score import score
from rankd.ranking.trace import Trace
from rankd.store.feature_store import FeatureStore


async def run_pipeline(
    request: RankRequest,
    received_at: int,
    *,
    models: LiveModels,
    store: FeatureStore,
    counters: LiveCounters,
    logger: RankingLogger,
    on_score: Callable[[Trace], None],
) -> Ranking:
    """Rank one request's candidates."""
    candidates = assign(request, received_at, models)
    if (model := candidates.model) is None:  # none has been published yet
        candidates = await arrange_unscored(candidates)
    else:
        candidates = await fetch(candidates, model, store, counters)
        candidates = await score(candidates, model, on_score)
        candidates = arrange(candidates)
        if request.explain:
            candidates = await explain(candidates, model, store)
    candidates = log(candidates, logger)
    return reply(candidates)
