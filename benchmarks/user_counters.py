"""Measure what the user's own counters cost in serving, ingestion and Redis's memory, on the reference workload."""

import time
from contextlib import ExitStack
from statistics import median

import redis

from benchmarks import harness
from benchmarks.harness import Contestants, line, write_requests
from benchmarks.workload import REFERENCE, SHOWN
from rankd.features.schema import MAX_IMPRESSIONS
from tests.processes import RANKD

CONFIGS = "counting-items", "counting"  # without and with the user's counters


def fill_impressions(address):
    """Show every user enough to fill their history of impressions, and return the events a second."""
    lists = MAX_IMPRESSIONS // SHOWN
    requests = REFERENCE.requests_for(SHOWN, lists * REFERENCE.users)
    events = [
        {
            "type": "impression",
            "user_id": f"user{k // lists}",
            "request_id": f"live{k}",
            "item_ids": shown["candidates"],
        }
        for k, shown in enumerate(requests)
    ]
    start = time.perf_counter()
    for first in range(0, len(events), 100):
        harness.get(address, "/v1/events", {"events": events[first : first + 100]})
    return len(events) / (time.perf_counter() - start)


def history_bytes(store):
    """Return the median size of a user's histories in Redis."""
    with redis.from_url(store) as client:
        return median(sum(map(client.memory_usage, client.keys(f"*:did:*:user{k}"))) for k in range(11))


def contest(folder, stores, model, options):
    with ExitStack() as stack:
        turns = Contestants()
        for config, store in stores.items():
            turns[config] = stack.enter_context(harness.serving(harness.trained(folder, model, config), store))
            harness.warm_item_cache(turns[config][1], REFERENCE.items)
        for candidates in options.candidates:
            file = write_requests(folder / "users.requests", "/v1/rank", REFERENCE.requests_for(candidates, 3000))
            rounds = [[turns.wrk(config, file, 1)["rps"] for config in CONFIGS] for _ in range(options.rounds)]
            ratio = median(rate / plain for plain, rate in rounds)
            line(model, candidates, f"{median(plain for plain, _ in rounds):.0f}", f"{ratio:.2f}")
        for config in CONFIGS:
            harness.check_not_degraded(turns.only(config))


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--models", nargs="+", default=["duet"])
    parser.add_argument("--candidates", nargs="+", type=int, default=[20, 100, 500])
    parser.add_argument("--rounds", type=int, default=5, help="the number of one-second turns for each service")
    options = parser.parse_args()
    folder = harness.workload_folder(REFERENCE, options.folder)
    (folder / "counting-items.toml").write_text(f"{(folder / 'counting.toml').read_text()}\n[counters]\nuser = false\n")
    with ExitStack() as stack:
        stores = {}
        line("config", "seconds to load", "impression events a second", "bytes of a user's histories")
        for config in CONFIGS:
            stores[config], scratch = stack.enter_context(harness.empty_redis())
            command = *RANKD, "load", "--config", folder / f"{config}.toml"
            _, seconds, _ = harness.run(*command, RANKD_STORE=stores[config], RANKD_STATE=scratch / "state")
            with harness.serving(harness.trained(folder, options.models[0], config), stores[config]) as (_, address):
                line(config, f"{seconds:.0f}", f"{fill_impressions(address):.0f}", history_bytes(stores[config]))
            # This counts the waiting events, which would otherwise take a share of the timed workers.
            harness.run(*command, RANKD_STORE=stores[config], RANKD_STATE=scratch / "state")
        line("model", "candidates", "requests/s without the user's counters", "share of that with them")
        for model in options.models:
            contest(folder, stores, model, options)


if __name__ == "__main__":
    main()
