"""Measure rankd at scale: ten million items and users, a 1 GB bundle, two workers, and fifty million events.

It needs 20 GB.
"""

import json
import shutil
import time
from contextlib import ExitStack
from statistics import median

import numpy as np
import psutil

from benchmarks import harness
from benchmarks.harness import LOAD_CORE, SERVICE_CORE, Contestants, line, metric, run, write_requests, wrk
from benchmarks.workload import REFERENCE, Workload
from rankd.features.ids import feature_id
from rankd.registry.versions import ModelRegistry
from rankd_training.export.bundle import write_bundle
from tests.processes import RANKD

LARGE = Workload(history=0, users=10_000_000, items=10_000_000, requests=50)
ROWS = 15_000_000  # in the large embedding table
SKEW = 1.05  # Zipf's exponent
CANDIDATES = 100
REQUESTS = 40_000  # this is more than a run sends, so that no request is repeated


def with_rows(folder, model, rows):
    """Load the reference model's trainer and groups, and add an untrained embedding for each of `rows` item ids."""
    harness.trained(folder, model)
    trainer, groups = harness.load_trainer(folder / "rankd.toml", folder / "rankd-state", model)
    ids = np.sort(np.fromiter((feature_id("item_id", f"item{k + 1}") for k in range(rows)), np.uint64))
    trainer.table.admit(ids, np.ones(rows), 1)
    trainer.use(trainer.samples)
    return trainer, groups


def large_bundle(folder):
    """Return a model registry whose FiBiNET has the large embedding table."""
    if not (models := folder / "large-fibinet").exists():
        with (store := ModelRegistry(models)).draft("main") as draft:
            write_bundle(*with_rows(folder, "fibinet", ROWS), draft, harness.MANIFEST_FIELDS)
            store.publish(draft)
    return models


def catalogue(root, redis, scratch):
    """Measure loading and ranking with ten million items, under skewed and under uniform traffic."""
    folder, stores = harness.workload_folder(REFERENCE, root), {"reference": f"{redis}/1", "large": redis}
    run(*RANKD, "load", "--config", folder / "rankd.toml", RANKD_STORE=stores["reference"])
    config = harness.workload_folder(LARGE, root) / "rankd.toml"
    _, seconds, megabytes = run(*RANKD, "load", "--config", config, RANKD_STORE=redis, RANKD_JOURNAL_MB=400)
    line("rankd load", f"{(LARGE.users + LARGE.items) / seconds:,.0f} rows a second", f"{megabytes:,} MB")
    requests = {"reference": REFERENCE.requests_for(CANDIDATES, 3000)}
    requests["skewed"], requests["cold"] = (LARGE.requests_for(CANDIDATES, REQUESTS, skew) for skew in (SKEW, None))
    files = {name: write_requests(scratch / name, "/v1/rank", own) for name, own in requests.items()}
    with ExitStack() as stack:
        turns, sent = Contestants(), dict.fromkeys(files, 0)
        for name in files:
            models = harness.trained(folder, "fibinet") if name == "reference" else large_bundle(folder)
            turns[name] = stack.enter_context(harness.serving(models, stores.get(name, redis)))
        harness.warm_item_cache(turns.only("reference"), REFERENCE.items)

        def turn(name, seconds):
            found = turns.wrk(name, files[name], seconds, first=sent[name])
            sent[name] += found["requests"] + harness.CONNECTIONS
            return found["rps"]

        def lookups(name):
            return np.array(
                [metric(turns.only(name), f'rankd_item_cache_lookups_total{{outcome="{x}"}}') for x in ("hit", "miss")]
            )

        turn("skewed", 40)  # this fills the cache
        before = {name: lookups(name) for name in files}
        rounds = [{name: turn(name, 1) for name in files} for _ in range(7)]
        line("traffic", "requests/s", "of the reference", "cache hits")
        for name in files:
            ratio = median(found[name] / found["reference"] for found in rounds)
            hits, misses = lookups(name) - before[name]
            line(name, round(median(found[name] for found in rounds)), f"{ratio:.2f}", f"{hits / (hits + misses):.0%}")
            harness.check_not_degraded(turns.only(name))


def bundle(root, redis, scratch):
    """Measure the start-up time, the p99 during a swap, and two workers' shared memory with the large bundle."""
    folder = harness.workload_folder(REFERENCE, root)
    run(*RANKD, "load", "--config", folder / "rankd.toml", RANKD_STORE=redis)
    store = ModelRegistry(shutil.copytree(large_bundle(folder), scratch / "models"))
    first = store.path("main", store.versions("main")[0])
    with store.draft("main") as draft:
        shutil.copytree(first, draft, dirs_exist_ok=True)
        versions = first.name, store.publish(draft)
    line("bundle", f"{sum(path.stat().st_size for path in first.iterdir()) / 1e9:.2f} GB")
    file = write_requests(scratch / "requests", "/v1/rank", REFERENCE.requests_for(CANDIDATES, 3000))
    start = time.perf_counter()
    with harness.serving(store.root, redis) as (_, address):
        assert metric(address, "rankd_model_loads_total") == 1
        line("ready in", f"{time.perf_counter() - start:.1f} s")
        harness.warm_item_cache(address, REFERENCE.items)
        pause, found = 32 * 2000 / wrk(address, file, 2)["rps"], []
        for k in range(4):
            quiet = wrk(address, file, 8, 32, pause_ms=pause)["p99"]
            store.write_metadata("main/PIN", versions[k % 2].encode())
            found.append((quiet, wrk(address, file, 8, 32, pause_ms=pause)["p99"]))
            assert metric(address, "rankd_model_loads_total") == k + 2, "the swap outlasted its measurement"
        line("p99 ms at half load, quiet and with a swap", *found, f"{median(b / a for a, b in found):.2f}x")
    with harness.serving(store.root, redis, "--workers", 2, core=f"{SERVICE_CORE},{LOAD_CORE}") as (process, address):
        while metric(address, "rankd_model_loads_total") < 2:
            time.sleep(0.2)
        wrk(address, file, 2)
        memory = [member.memory_full_info() for member in harness.process_tree(process)]
        line(
            "two workers, MB",
            "resident",
            sum(m.rss for m in memory) // 10**6,
            "shared pages counted once",
            sum(m.pss for m in memory) // 10**6,
        )


def workers(root, redis, scratch):
    """Compare two workers with one. Redis and wrk take a share of the second core, as the last column shows."""
    folder = harness.workload_folder(REFERENCE, root)
    run(*RANKD, "load", "--config", folder / "rankd.toml", RANKD_STORE=redis)
    file, turns = (
        write_requests(scratch / "requests", "/v1/rank", REFERENCE.requests_for(CANDIDATES, 3000)),
        Contestants(),
    )
    with ExitStack() as stack:
        for count, cores in ((1, SERVICE_CORE), (2, f"{SERVICE_CORE},{LOAD_CORE}")):
            command = harness.trained(folder, "fibinet"), redis, "--workers", count
            turns[count] = stack.enter_context(harness.serving(*command, core=cores))
            turns.wrk(count, file, 10)

        def turn(count):
            members = harness.process_tree(psutil.Process(turns[count][0].pid))
            before = sum(sum(member.cpu_times()[:2]) for member in members)
            rate = turns.wrk(count, file, 2)["rps"]
            return rate, (sum(sum(member.cpu_times()[:2]) for member in members) - before) / 2

        rounds = np.array([[turn(1), turn(2)] for _ in range(5)])
        for count in turns:
            harness.check_not_degraded(turns.only(count))
        line(
            "two workers over one",
            f"{np.median(rounds[:, 1, 0] / rounds[:, 0, 0]):.2f}",
            "their cores",
            np.median(rounds[:, :, 1], 0).round(2),
        )


def events(root, _, scratch):
    """Time `rankd train` on five million and on fifty million events."""
    line("rankd train: duet, counters, one epoch", "seconds", "peak MB", "test AUC")
    for requests in (250_000, 2_500_000):
        config = harness.workload_folder(Workload(requests=requests), root) / "counting.toml"
        env = {"RANKD_MODELS": scratch / "models", "RANKD_STATE": scratch / "state"}
        output, seconds, megabytes = run(
            *RANKD, "train", "--no-load", "--json", "--config", config, "--model", "duet", **env
        )
        line(
            f"{requests * 20:,} events",
            round(seconds),
            f"{megabytes:,}",
            f"{json.loads(output)['test']['all']['auc']:.4f}",
        )


def vocabulary(root, *_):
    """Measure training speed with ten million more embeddings in the table, which no batch uses."""
    line("more rows in the table", "training rows/s")
    for rows in (0, 10_000_000, 0, 10_000_000):
        trainer, groups = with_rows(harness.workload_folder(REFERENCE, root), "duet", rows)
        times = []
        trainer.learn(trainer.second, groups, 2000, listeners=[lambda _, own=times: own.append(time.process_time())])
        line(f"{rows:,}", f"{2000 / median(np.diff(times)):,.0f}")


if __name__ == "__main__":
    harness.run_parts(__doc__, workers, bundle, catalogue, vocabulary, events)
