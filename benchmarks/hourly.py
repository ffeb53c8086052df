"""The hourly loop on the reference workload: events a second into one worker, and the time of each hour's retrain.

Needs what serving.py needs.
"""

import argparse
import asyncio
import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import polars as pl
import workload
from serving import RANKD, SERVICE_CORE, run, server, stage, wrk

from rankd.clock import HOUR, MINUTE, system_clock
from rankd.store import open_store
from rankd.store.counting import Counters
from rankd.store.events import Event
from rankd.store.journal import RANKINGS, Entry, encode_lines

BODIES = 4000


async def counted(location):
    """Waits for the worker's counters to reach the journal's end."""
    store = open_store(location)
    while True:
        cursor = (await Counters(store).state()).cursor
        if cursor and not (await store.read(list(cursor.offsets), cursor, 1)).lines:
            return await store.close()
        await asyncio.sleep(0.02)


def ingest(folder, store, items, seconds):
    """Counting is part of the work, so the time runs until it is done."""
    workload.write_events(folder / "events.jsonl", BODIES, items)
    env = {"RANKD_STORE": store, "RANKD_MODELS": str(folder / "counting-fibinet")}
    with server(SERVICE_CORE, *RANKD, "serve", **env) as (_, port):
        time.sleep(3)
        sent = wrk(f"http://127.0.0.1:{port}/v1/events", folder / "events.jsonl", 4, seconds)["rps"] * seconds
        assert sent < BODIES, "events were repeated; lower --seconds"
        start = time.perf_counter()
        asyncio.run(counted(store))
        lag = time.perf_counter() - start
    print(f"| {store.split(':')[0]} | {items} | {100 * sent / (seconds + lag):,.0f} | {lag:.2f} |", flush=True)


async def journal_an_hour(location, folder, start, rows):
    """The workload's logged requests again, under new ids, as the service journals them."""
    logged = pl.read_parquet(folder / "events.parquet").group_by("request_id", "user_id", *workload.CONTEXT)
    logged = logged.agg("item_id", clicks=pl.col("item_id").filter("clicked"))
    requests = logged.sample(rows // workload.SHOWN, with_replacement=True, seed=start // HOUR)
    times = np.linspace(start, start + 25 * MINUTE, len(requests)).astype(int).tolist()
    store, rankings, events = open_store(location), [], []
    for at, row in zip(times, requests.iter_rows(named=True), strict=True):
        about, context = (row["user_id"], f"r{at}"), {name: row[name] for name in workload.CONTEXT}
        data = json.dumps({"model": "fibinet", "version": "", "user": context})
        rankings.append(Entry("ranking", at, *about, data=data))
        events.append(Event(Entry("event", at + 100, *about, "impression", row["item_id"])))
        events += [Event(Entry("event", at + 9000, *about, "click", [item])) for item in row["clicks"]]
    await store.backend.append(RANKINGS, encode_lines(rankings))
    await store.add_events(events)
    await Counters(store).catch_up()
    await store.close()


def hours(folder, scratch, store, options):
    env = {"RANKD_STORE": store, "RANKD_CLOCK": str(scratch / "clock.json")}
    env["RANKD_MODELS"] = str(shutil.copytree(folder / "counting-fibinet", scratch / "models"))
    env["RANKD_STATE"] = str(shutil.copytree(folder / "counting-state", scratch / "state"))
    run(*RANKD, "load", "--config", folder / "counting.toml", RANKD_STORE=store)
    print("| hour | rows | outcome | seconds of `rankd retrain` | peak MB |")
    first = (system_clock() // HOUR + 2) * HOUR
    for hour, start in enumerate(range(first, first + options.hours * HOUR, HOUR)):
        asyncio.run(journal_an_hour(store, folder, start, options.rows))
        (scratch / "clock.json").write_text(json.dumps([start + HOUR, 0]))
        command = [*RANKD, "retrain", "--json", "--model", "fibinet", "--config", str(folder / "counting.toml")]
        began = time.perf_counter()
        with subprocess.Popen(command, env=os.environ | env, stdout=subprocess.PIPE) as process:
            (report,), (_, _, usage) = json.load(process.stdout), os.wait4(process.pid, 0)
        cells = f"{report['outcome']} | {time.perf_counter() - began:.0f} | {usage.ru_maxrss // 1000:,}"
        print(f"| {hour + 1} | {report['rows']:,} | {cells} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keep the data and the trained models here between runs")
    parser.add_argument("--seconds", type=int, default=4, help="of sending events; 0 leaves that out")
    parser.add_argument("--hours", type=int, default=3)
    parser.add_argument("--rows", type=int, default=1_000_000, help="in each hour")
    options = parser.parse_args()
    with stage(options.folder) as (folder, scratch, redis):
        print("| store | items an impression | events a second | seconds until all are counted |")
        for store in (f"{redis}/1", f"sqlite://{scratch}/store.sqlite") * bool(options.seconds):
            for items in (1, 10):
                ingest(folder, store, items, options.seconds)
        if options.hours:
            hours(folder, scratch, redis, options)


if __name__ == "__main__":
    main()
