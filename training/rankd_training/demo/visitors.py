"""The simulated site as a recommender backend: it asks for rankings and reports what its readers do."""

import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

import httpx
import numpy as np

from rankd.clock import HOUR, Clock
from rankd_training.demo.simulator import SHOWN, NewsSite

_CANDIDATES = 20
_RANDOM_SHARE = 0.2  # of visits, which are shown a random order to compare with
_PAUSE = 0.1  # seconds between visits


class Visitors:
    def __init__(self, site: NewsSite, http: httpx.Client, clock: Clock) -> None:
        self._site, self._http, self._clock = site, http, clock
        self._random, self._known = np.random.default_rng(clock()), site.live(site.end).stop
        self._hour, self._shown, self._clicked = Counter[str](), Counter[str](), Counter[str]()

    def hours(self, stop: threading.Event) -> Iterator[dict[str, Any]]:
        """Visits until it is stopped, and reports after each hour. It waits for a service that is away."""
        hour = self._clock() // HOUR
        while not stop.wait(_PAUSE):
            try:
                self._visit(now := self._clock())
            except httpx.HTTPError:
                continue
            if now // HOUR > hour and len(self._shown) == 2:
                rates = {order: self._clicked[order] / shown for order, shown in self._shown.items()}
                yield {"requests": self._hour["requests"], "articles": self._hour["articles"], **rates}
                hour, self._hour = now // HOUR, Counter()

    def _visit(self, now: int) -> None:
        site, random, live = self._site, self._random, self._site.live(now)
        if new := range(max(self._known, live.start), live.stop):
            items = [{"id": f"a{k}", "features": site.article(k).features} for k in new]
            self._http.put("/v1/items", json={"items": items}).raise_for_status()
            self._known = live.stop
            self._hour["articles"] += len(new)
        user, phone = int(random.integers(len(site.ages))), random.random() < 0.6
        candidates = [f"a{k}" for k in random.choice(live, min(_CANDIDATES, len(live)), replace=False)]
        context = {"device": "phone" if phone else "desktop"}
        request = {"user_id": f"u{user}", "context": context, "candidates": candidates}
        ranking = self._http.post("/v1/rank", json=request).raise_for_status().json()
        order = "random" if random.random() < _RANDOM_SHARE else "ranked"
        shown = (candidates if order == "random" else [item["id"] for item in ranking["items"]])[:SHOWN]
        clicked = random.logistic(size=SHOWN) < site.logits(
            now, user, phone, [site.article(int(id[1:])) for id in shown]
        )
        about = {"request_id": ranking["request_id"], "user_id": f"u{user}"}
        events = [about | {"type": "impression", "item_ids": shown, "positions": list(range(SHOWN))}]
        events += [about | {"type": "click", "item_id": shown[k]} for k in np.flatnonzero(clicked)]
        self._http.post("/v1/events", json={"events": events}).raise_for_status()
        self._hour["requests"] += 1
        self._shown[order] += SHOWN
        self._clicked[order] += int(clicked.sum())
