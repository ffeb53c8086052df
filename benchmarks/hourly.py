"""Measure the hourly loop on the reference workload: one worker's events a second, and each retrain's time."""

import asyncio
import json
import shutil
import time

import numpy as np
import polars as pl

from benchmarks import harness
from benchmarks.harness import line, run, wrk
from benchmarks.workload import REFERENCE, SHOWN
from rankd.clock import HOUR, MINUTE, system_clock
from rankd.ingest.event_writer import write_events
from rankd.ingest.messages import ValidEvent
from rankd.store import open_store
from rankd.store.journal import RANKINGS, JournalEntry, encode_lines
from rankd.store.online_counters import OnlineCounters
from tests.processes import RANKD

BODIES = 4000


async def wait_until_counted(location):
    """Wait until the worker's counters have reached the end of the journal."""
    store = open_store(location)
    while True:
        cursor = (await OnlineCounters(store).state()).cursor
        if cursor and not (await store.read(list(cursor.offsets), cursor, 1)).lines:
            return await store.close()
        await asyncio.sleep(0.02)


def ingest(models, scratch, store, items, seconds):
    """Print the events a second that one worker takes in. The time runs until they have been counted too."""
    file = harness.write_requests(scratch / "events", "/v1/events", REFERENCE.events(BODIES, items))
    with harness.serving(models, store) as (_, address):
        time.sleep(1)
        sent = wrk(address, file, seconds, 4)["requests"]
        assert sent < BODIES, "events were repeated; lower --seconds"
        start = time.perf_counter()
        asyncio.run(wait_until_counted(store))
        lag = time.perf_counter() - start
    line(store.split(":")[0], items, f"{100 * sent / (seconds + lag):,.0f}", f"{lag:.2f}")


async def journal_an_hour(location, folder, start, rows):
    """Write an hour of traffic as the service would journal it, by sampling the logged requests under new ids."""
    logged = pl.read_parquet(folder / "events").group_by("request_id", "user_id", *REFERENCE.context)
    logged = logged.agg("item_id", clicks=pl.col("item_id").filter("clicked"))
    requests = logged.sample(rows // SHOWN, with_replacement=True, seed=start // HOUR)
    times = np.linspace(start, start + 25 * MINUTE, len(requests)).astype(int).tolist()
    store, rankings, events = open_store(location), [], []
    for at, row in zip(times, requests.iter_rows(named=True), strict=True):
        about, context = (row["user_id"], f"r{at}"), {name: row[name] for name in REFERENCE.context}
        data = json.dumps({"model": "fibinet", "version": "", "user": context})
        rankings.append(JournalEntry("ranking", at, *about, data=data))
        events.append(ValidEvent(JournalEntry("event", at + 100, *about, "impression", row["item_id"])))
        events += [ValidEvent(JournalEntry("event", at + 9000, *about, "click", [item])) for item in row["clicks"]]
    await store.backend.append(RANKINGS, encode_lines(rankings))
    await write_events(store, events)
    await OnlineCounters(store).catch_up()
    await store.close()


def hours(folder, scratch, store, options):
    """Print the time and the peak memory of `rankd retrain` for each of several hours."""
    env = {"RANKD_STORE": store, "RANKD_CLOCK": scratch / "clock.json"}
    env["RANKD_MODELS"] = shutil.copytree(harness.trained(folder, options.model, "counting"), scratch / "models")
    env["RANKD_STATE"] = shutil.copytree(folder / "counting-state", scratch / "state")
    run(*RANKD, "load", "--config", folder / "counting.toml", **env)
    line("hour", "rows", "outcome", "seconds of `rankd retrain`", "peak MB")
    first = (system_clock() // HOUR + 2) * HOUR
    for hour, start in enumerate(range(first, first + options.hours * HOUR, HOUR)):
        asyncio.run(journal_an_hour(store, folder, start, options.rows))
        (scratch / "clock.json").write_text(json.dumps([start + HOUR, 0]))
        command = "retrain", "--json", "--model", options.model, "--config", folder / "counting.toml"
        output, seconds, megabytes = run(*RANKD, *command, **env)
        (report,) = json.loads(output)
        line(hour + 1, f"{report['rows']:,}", report["outcome"], round(seconds), f"{megabytes:,}")


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--model", default="duet")
    parser.add_argument("--seconds", type=int, default=4, help="how long to send events; 0 skips that part")
    parser.add_argument("--hours", type=int, default=3)
    parser.add_argument("--rows", type=int, default=1_000_000, help="the number of rows in each hour")
    options = parser.parse_args()
    folder = harness.workload_folder(REFERENCE, options.folder)
    with harness.empty_redis() as (redis, scratch):
        line("store", "items an impression", "events a second", "seconds until all are counted")
        stores = [f"{redis}/1", f"sqlite://{scratch}/store.sqlite"] if options.seconds else []
        for store in stores:
            for items in (1, 10):
                ingest(harness.trained(folder, options.model, "counting"), scratch, store, items, options.seconds)
        if options.hours:
            hours(folder, scratch, redis, options)


if __name__ == "__main__":
    main()
