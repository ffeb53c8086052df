"""A simulated news site, whose readers have tastes that drift, and whose articles appear, age and go."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd.clock import DAY, HOUR
from rankd.features.times import format_time

SECTIONS = {  # the words that each section's titles and topics are made of
    "sport": "final goal derby coach league transfer",
    "politics": "vote minister bill election coalition budget",
    "business": "market shares profit merger bank prices",
    "science": "study planet gene climate fossil vaccine",
    "culture": "film novel album festival stage museum",
    "travel": "island rail hotel hiking coast weekend",
}
SHOWN = 10  # articles on a page
_LIFE = 2 * DAY  # an article is shown for this long

CONFIG = """\
[data]
events = "events.csv"
items = "items.csv"
users = "users.csv"
label = "clicked"
label_window = "5m"
position = "position"

[features.user]
user_id = "category"
age = "number"

[features.context]
device = "category"

[features.item]
item_id = "category"
section = "category"
topics = { type = "tags", separator = "|" }
title = "text"
published = "time"

[history]
length = 20
fields = ["item_id", "section"]

[models.main]
type = "duet"
epochs = 4

[models.din]
type = "din"
epochs = 4
"""


class Article(NamedTuple):
    """An article's `features`, which rankd sees, and the true causes of its clicks, which it does not."""

    features: dict[str, str]
    published: int
    section: int
    appeal: float


class NewsSite:
    """A site with a known click model, which is the same for the same seed.

    Its log covers the two weeks up to `end`. After that, articles keep appearing at the same pace.
    """

    def __init__(self, end: int, *, users: int = 400, articles: int = 600, seed: int = 0) -> None:
        self.start = end - 14 * DAY
        self.end = end
        self._seed = seed
        random = self._random = np.random.default_rng(seed)
        self.ages = random.integers(16, 80, users)
        from_the_start = random.random(users) < 0.7
        join_times = random.integers(self.start, end, users)
        join_times[from_the_start] = self.start
        self._joined = np.sort(join_times)
        self._tastes = random.normal(size=(2, users, len(SECTIONS)))  # each reader drifts between two tastes
        self._tastes[0, :, 1] += (self.ages - 48) / 30  # older readers like politics
        self._interval = (end - self.start + _LIFE) / (articles - 1)  # the time between two articles
        self._logged = self._articles(range(articles), random)

    def live(self, time: int) -> range:
        """Return the numbers of the articles that can be shown at this time. There are always enough for a page."""
        last = int((time - self.start + _LIFE) / self._interval) + 1
        return range(min(math.ceil((time - self.start) / self._interval), last - SHOWN), last)

    def article(self, number: int) -> Article:
        """Return an article. One from after the log has its own seed, so that every process makes the same one."""
        if number < len(self._logged):
            return self._logged[number]
        return self._articles([number], np.random.default_rng([self._seed, number]))[0]

    def logits(self, time: int, user: int, phone: bool, shown: Sequence[Article]) -> NDArray[np.float64]:
        """Return the true logit of a click on each article, when they are shown in this order."""
        published = np.array([article.published for article in shown])
        section = np.array([article.section for article in shown])
        appeal = np.array([article.appeal for article in shown])
        drift = 1 - abs(1 - 0.4 * (time - self.start) / (self.end - self.start) % 2)  # it goes from 0 to 1 and back
        taste = ((1 - drift) * self._tastes[0, user] + drift * self._tastes[1, user])[section]
        logits = -1.2 + 1.3 * taste + appeal - (time - published) / HOUR / 30 - 0.08 * np.arange(len(shown))
        return np.asarray(logits + 0.7 * (phone & (section == 0)))  # sport is read on phones

    def write(self, folder: Path, requests: int = 6000) -> None:
        """Write events.csv, items.csv and users.csv, and a rankd.toml for them."""
        random = self._random
        time = np.sort(random.integers(self.start, self.end, requests))
        user = (random.random(requests) * self._joined.searchsorted(time, "right")).astype(int)
        phone = random.random(requests) < 0.6
        shown = np.array([random.choice(np.asarray(self.live(at)), SHOWN, replace=False) for at in time.tolist()])
        articles = ([self._logged[k] for k in row] for row in shown)
        visits = zip(time.tolist(), user.tolist(), phone.tolist(), articles, strict=True)
        logits = np.array([self.logits(*visit) for visit in visits])
        events = {
            "request_id": _ids("r", np.arange(requests).repeat(SHOWN)),
            "timestamp": pl.Series([_date(at) for at in time.tolist()]).gather(np.arange(requests).repeat(SHOWN)),
            "user_id": _ids("u", user.repeat(SHOWN)),
            "item_id": _ids("a", shown.ravel()),
            "position": np.tile(np.arange(SHOWN), requests),
            "device": np.where(phone, "phone", "desktop").repeat(SHOWN),
            "clicked": (random.logistic(size=logits.shape) < logits).ravel().astype(np.int8),
        }
        folder.mkdir(parents=True, exist_ok=True)
        pl.DataFrame(events).write_csv(folder / "events.csv")
        items = [{"item_id": f"a{k}", **article.features} for k, article in enumerate(self._logged)]
        pl.DataFrame(items).write_csv(folder / "items.csv")
        users = {"user_id": _ids("u", np.arange(len(self.ages))), "age": self.ages}
        pl.DataFrame(users).write_csv(folder / "users.csv")
        (folder / "rankd.toml").write_text(CONFIG)

    def _articles(self, numbers: Sequence[int], random: np.random.Generator) -> list[Article]:
        names = list(SECTIONS)
        sections = random.integers(len(names), size=len(numbers))
        quality = random.normal(0, 0.4, len(numbers))
        words = [random.choice(SECTIONS[names[s]].split(), 3, replace=False).tolist() for s in sections]
        exclusive = random.random(len(numbers)) < 0.2
        articles = []
        for k, number in enumerate(numbers):
            published = int(self.start - _LIFE + number * self._interval)
            features = {
                "section": names[sections[k]],
                "topics": "|".join(words[k][: 1 + number % 2]),
                "title": "Exclusive: " * int(exclusive[k]) + " ".join(words[k]).capitalize(),
                "published": _date(published),
            }
            articles.append(Article(features, published, int(sections[k]), quality[k] + 0.8 * exclusive[k]))
        return articles


def _ids(prefix: str, numbers: NDArray[np.int64]) -> pl.Series:
    return prefix + pl.Series(numbers).cast(pl.String)


def _date(millis: int) -> str:
    return f"{format_time(millis)[:19]}Z"
