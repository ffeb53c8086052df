"""The simulated site's traffic: it asks the service for rankings, and reports what its readers do."""

import json
import shlex
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

import httpx
import numpy as np

from rankd.clock import HOUR, Clock
from rankd_training.demo.simulator import SHOWN, NewsSite

_CANDIDATES = 20  # articles in each request
_RANDOM_SHARE = 0.2  # this share of the visits is shown a random order, as a baseline for the ranker
_PAUSE = 0.1  # real seconds between visits


class Visitors:
    """Plays the site's backend and its readers against a running service, over HTTP."""

    def __init__(self, site: NewsSite, http: httpx.Client, clock: Clock) -> None:
        self._site = site
        self._http = http
        self._clock = clock
        self._random = np.random.default_rng(clock())
        self._next_article = site.live(site.end).stop  # the service has the earlier ones from the items' file
        self._this_hour = Counter[str]()
        self._shown = Counter[str]()  # since the start, by order: "ranked" or "random"
        self._clicked = Counter[str]()

    def hours(self, stop: threading.Event) -> Iterator[dict[str, Any]]:
        """Visit until `stop` is set, and yield a report after each hour. While the service is down, keep trying.

        A report has that hour's numbers of requests and new articles, and each order's click rate since the start.
        """
        hour = self._clock() // HOUR
        while not stop.wait(_PAUSE):
            now = self._clock()
            try:
                self._send_new_articles(now)
                self._visit(now)
            except httpx.HTTPError:
                continue
            if now // HOUR > hour and len(self._shown) == 2:
                rates = {order: self._clicked[order] / shown for order, shown in self._shown.items()}
                yield {"requests": self._this_hour["requests"], "articles": self._this_hour["articles"], **rates}
                hour = now // HOUR
                self._this_hour.clear()

    def _send_new_articles(self, now: int) -> None:
        live = self._site.live(now)
        if new := range(max(self._next_article, live.start), live.stop):
            items = [{"id": f"a{k}", "features": self._site.article(k).features} for k in new]
            self._http.put("/v1/items", json={"items": items}).raise_for_status()
            self._next_article = live.stop
            self._this_hour["articles"] += len(new)

    def _visit(self, now: int) -> None:
        """Have some live articles ranked for a random reader, and report the impressions and that reader's clicks."""
        site, random = self._site, self._random
        live = site.live(now)
        user = int(random.integers(len(site.ages)))
        phone = random.random() < 0.6
        candidates = [f"a{k}" for k in random.choice(live, min(_CANDIDATES, len(live)), replace=False)]
        context = {"device": "phone" if phone else "desktop"}
        request = {"user_id": f"u{user}", "context": context, "candidates": candidates}
        ranking = self._http.post("/v1/rank", json=request).raise_for_status().json()
        order = "random" if random.random() < _RANDOM_SHARE else "ranked"
        shown = (candidates if order == "random" else [item["id"] for item in ranking["items"]])[:SHOWN]
        articles = [site.article(int(id[1:])) for id in shown]
        clicked = random.logistic(size=SHOWN) < site.logits(now, user, phone, articles)
        ids = {"request_id": ranking["request_id"], "user_id": f"u{user}"}
        events = [ids | {"type": "impression", "item_ids": shown, "positions": list(range(SHOWN))}]
        events += [ids | {"type": "click", "item_id": shown[k]} for k in np.flatnonzero(clicked)]
        self._http.post("/v1/events", json={"events": events}).raise_for_status()
        self._this_hour["requests"] += 1
        self._shown[order] += SHOWN
        self._clicked[order] += int(clicked.sum())


def example_request(site: NewsSite, url: str) -> str:
    """Return a curl command that ranks the newest articles, and one that the model has never seen (a cold start)."""
    newest = [f"a{k}" for k in site.live(site.end)[-6:]]
    unseen = {"id": "just-in", "features": {"section": "sport", "title": "Exclusive: derby coach"}}
    request = {"user_id": "u7", "context": {"device": "phone"}, "top_k": 5, "candidates": [*newest, unseen]}
    options = "-s --retry 5 --retry-connrefused -H 'Content-Type: application/json'"
    return f"curl {options} {url}/v1/rank -d {shlex.quote(json.dumps(request))}"
