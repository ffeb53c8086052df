"""Time each way of calling rankd, and workloads far from the reference one, to find where rankd is slowest."""

import asyncio
import json
import shutil
import time
from pathlib import Path
from statistics import median
from tempfile import mkdtemp

import polars as pl

import rankd
from benchmarks import harness
from benchmarks.harness import line, metric, run, write_requests, wrk
from benchmarks.workload import REFERENCE, Workload
from rankd_training.export.bundle import write_bundle
from rankd_training.models import NETWORKS
from tests.processes import RANKD

CANDIDATES = 1, 20, 100, 500, 5000
SHAPES = {  # the numbers of user fields and item fields, and the history's length
    "fibinet": [(3, 2, 0), (23, 14, 0), (36, 24, 0)],
    "duet": [(3, 2, 0), (23, 14, 0), (36, 24, 0)],
    "din": [(12, 8, 0), (7, 5, 130), (12, 8, 500)],
}


def ms_per_request(address, scratch, requests, candidates):
    """Return the time for which each request occupies the service's core under full load."""
    file = write_requests(scratch / "requests", "/v1/rank", requests)
    return f"{1000 / wrk(address, file, 1 + (candidates > 500), 8 if candidates <= 500 else 2)['rps']:.2f}"


def sample_requests(workload, candidates):
    """Return enough requests with this many candidates for a short run."""
    return list(workload.requests_for(candidates, min(3000, 200_000 // candidates)))


def ranking(root, redis, scratch):
    """Time `rankd load`, and then ranking over HTTP on each store, through `Ranker` and through the clients."""
    folder = harness.workload_folder(REFERENCE, root)
    models, stores = harness.trained(folder, "duet"), {"Redis": redis, "SQLite": str(scratch / "store.sqlite")}
    for name, store in stores.items():
        output, seconds, _ = run(*RANKD, "load", "--json", "--config", folder / "counting.toml", RANKD_STORE=store)
        rows = sum(json.loads(output)[kind] for kind in ("items", "users", "clicks", "counters"))
        print(f"rankd load into {name}: {rows:,} rows in {seconds:.1f} s, {rows / seconds:,.0f} a second")
    line("duet, ms a request", *CANDIDATES)
    cases = [(f"HTTP, {name}", store, {}, dict) for name, store in stores.items()]
    cases += [
        (f"HTTP, {name}, cold cache", store, {"RANKD_ITEM_CACHE_MB": 0.001}, dict) for name, store in stores.items()
    ]
    for name, store, env, shaped in [*cases, ("HTTP, inline features", redis, {}, REFERENCE.with_features)]:
        with harness.serving(models, store, **env) as (_, address):
            harness.warm_item_cache(address, 0 if env else REFERENCE.items)
            line(
                name,
                *(ms_per_request(address, scratch, map(shaped, sample_requests(REFERENCE, n)), n) for n in CANDIDATES),
            )
            harness.check_not_degraded(address)
    with rankd.Ranker(models, redis) as ranker:
        for first in range(1, REFERENCE.items + 1, 5000):
            ranker.rank([f"item{k}" for k in range(first, first + 5000)])
        line("Ranker, one at a time", *(one_at_a_time(ranker.rank, n) for n in CANDIDATES))
    with harness.serving(models, redis) as (_, address), rankd.Client(url := f"http://{address}") as client:
        harness.warm_item_cache(address, REFERENCE.items)
        line("Client, one at a time", *(one_at_a_time(client.rank, n) for n in CANDIDATES))
        with asyncio.Runner() as runner:
            other = rankd.AsyncClient(url)
            line(
                "AsyncClient, the same",
                *(one_at_a_time(lambda **r: runner.run(other.rank(**r)), n) for n in CANDIDATES),
            )
            runner.run(other.close())


def one_at_a_time(rank, candidates):
    """Return the median latency in milliseconds of requests that are made one after another."""
    times = []
    for request in sample_requests(REFERENCE, candidates)[:200]:
        start = time.perf_counter()
        rank(**request)
        times.append(time.perf_counter() - start)
    return f"{median(times) * 1000:.2f}"


def shapes(root, redis, scratch):
    """Time ranking with few and with many fields, and with long histories."""
    line("model, ms a request", "fields", "history", "precision", *CANDIDATES)
    for model, own in SHAPES.items():
        for users, items, history in own:
            workload = Workload(users, items, history, users=300, items=10_000, requests=500)
            folder, store = harness.workload_folder(workload, root), str(scratch / f"{model}{users}{history}.sqlite")
            run(*RANKD, "load", "--config", folder / "rankd.toml", RANKD_STORE=store)
            with harness.serving(harness.trained(folder, model), store) as (_, address):
                harness.warm_item_cache(address, workload.items)
                precision = json.loads(harness.get(address, "/v1/models"))["models"][0]["precision"]
                cells = [ms_per_request(address, scratch, sample_requests(workload, n), n) for n in CANDIDATES]
            line(model, users + items, history, precision, *cells)


def types(root, *_):
    """Time every model type, each fitted for one epoch to 8,000 rows with a history."""
    folder = harness.workload_folder(Workload(requests=500, users=300, items=10_000), root)
    text = (folder / "rankd.toml").read_text().split("[models.")[0]
    text += "".join(f'[models.{name}]\ntype = "{name}"\nepochs = 1\nbatch_size = 1000\n' for name in NETWORKS)
    (folder / "types.toml").write_text(text)
    line("type", "seconds to fit", "ms in the network for 100 candidates", "precision")
    for row in json.loads(run(*RANKD, "compare", "--json", "--config", folder / "types.toml")[0]):
        if row["type"] in NETWORKS:
            cells = [row["error"]]
            if not row["error"]:
                cells = [f"{row['seconds']:.1f}", f"{row['latency_ms']:.2f}", row["precision"]]
            line(row["type"], *cells)


def commands(root, redis, scratch):
    """Time the commands from start to exit, including their imports."""
    line("command", "rows", "seconds")
    for workload in (Workload(requests=500, users=300, items=10_000), REFERENCE):
        folder, rows = harness.workload_folder(workload, root), workload.requests * 20
        env = {"RANKD_MODELS": scratch / "models", "RANKD_STATE": scratch / "state", "RANKD_STORE": redis}
        options = "--config", folder / "counting.toml", "--model", "duet"
        pl.read_parquet(folder / "events").write_csv(scratch / "rows.csv")
        timed = [["train", "--force", "--no-load"], ["score", scratch / "rows.csv", "--output", scratch / "scores.csv"]]
        if workload is REFERENCE:  # the other log is too short to replay
            timed.append(["replay", "--every", "1h"])
        for command in timed:
            line(command[0], f"{rows:,}", f"{run(*RANKD, *command, *options, **env)[1]:.1f}")
        line("export", "", f"{export_seconds(folder, scratch):.1f}")
        start = time.perf_counter()
        with harness.serving(scratch / "models", redis) as (_, address):
            assert metric(address, "rankd_model_loads_total") == 1
            line("serve, until ready", "", f"{time.perf_counter() - start:.1f}")
        shutil.rmtree(scratch / "models")


def export_seconds(folder, scratch):
    trainer, groups = harness.load_trainer(folder / "counting.toml", scratch / "state", "duet")
    start = time.perf_counter()
    write_bundle(trainer, groups, Path(mkdtemp(dir=scratch)), harness.MANIFEST_FIELDS)
    return time.perf_counter() - start


if __name__ == "__main__":
    harness.run_parts(__doc__, ranking, shapes, types, commands)
