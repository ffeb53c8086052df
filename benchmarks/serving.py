"""Measure the requests a second of rankd and its peers on the reference workload. They take turns on one core."""

import time
from contextlib import ExitStack
from statistics import median

import numpy as np

from benchmarks import harness, peers
from benchmarks.harness import CONNECTIONS, Contestants, line, metric, write_requests
from benchmarks.workload import REFERENCE, fill_baseline
from tests.processes import RANKD

MAIN = "fibinet", "din"
BODIES = 3000
AS_SHIPPED = "baseline", "Triton"  # the peers that count for the ratio
VARIANTS = {"rankd": {}, "float32": {"RANKD_PRECISION": "float32"}, "counters": {}}
NETWORK = 'rankd_stage_duration_seconds_sum{stage="network"}'


def requests_file(folder, service, candidates):
    """Return the file of requests in this service's format, and write it if it is not there yet."""
    kind = service.split()[0] if service.split()[0] in AS_SHIPPED else "rankd"
    if not (file := folder / f"{kind}-{candidates}.requests").exists():
        requests = REFERENCE.requests_for(candidates, BODIES)
        if kind == "Triton":
            table = np.load(folder / "baseline/items.npy")
            write_requests(file, "/v2/models/ranker/infer", peers.for_triton(requests, table))
        elif kind == "baseline":
            write_requests(file, "/rank", map(peers.for_baseline, requests))
        else:
            write_requests(file, "/v1/rank", requests)
    return file


def contest(folder, scratch, store, model, options):
    """Measure rankd and the peers on one model. `duet` runs against FiBiNET's peers, as it is meant to rank as well."""
    with ExitStack() as stack:
        graph, turns = peers.graphs(folder) / f"{model}.onnx", Contestants()
        turns["baseline"] = stack.enter_context(peers.baseline(graph, store))
        turns["Triton"] = stack.enter_context(peers.triton(graph, scratch))
        turns["baseline int8"] = stack.enter_context(peers.baseline(graph.with_suffix(".int8.onnx"), store))
        own = (VARIANTS if model in MAIN else {"rankd": {}}) | ({"duet": {}} if model == "fibinet" else {})
        for name, env in own.items():
            models = harness.trained(
                folder, "duet" if name == "duet" else model, "counting" if name == "counters" else "rankd"
            )
            turns[name] = stack.enter_context(harness.serving(models, store, **env))
            harness.warm_item_cache(turns[name][1], REFERENCE.items)
        for candidates in options.candidates if model in MAIN else options.candidates[-1:]:
            files = {name: requests_file(folder, name, candidates) for name in turns}
            rounds = [{name: turns.wrk(name, files[name], 1)["rps"] for name in turns} for _ in range(options.rounds)]
            rates = {name: median(found[name] for found in rounds) for name in turns}
            best = max(AS_SHIPPED, key=rates.get)
            for name in turns:
                ratio = median(found[name] / found[best] for found in rounds)
                cells = [f"{rates[name]:.0f}", f"{ratio:.2f}"]
                if model in MAIN and name in (best, "rankd", "duet"):
                    cells += at_half_load(turns, name, files[name], rates[best], options.seconds)
                    if name in own:
                        cells.append(f"{outside_the_network(turns, name, files[name]) * 1e6 / rates[name]:.0f}")
                line(model, candidates, name, *cells)
        for name in own:
            harness.check_not_degraded(turns.only(name))


def at_half_load(turns, name, file, capacity, seconds):
    """Return p50 and p99 at half the fastest peer's capacity. Each connection pauses at random between requests."""
    found = turns.wrk(name, file, seconds, 4 * CONNECTIONS, pause_ms=4 * CONNECTIONS * 2000 / capacity)
    return found["p50"], found["p99"]


def outside_the_network(turns, name, file):
    """Return the share of a busy core's time that is not spent in the `network` stage."""
    address = turns.only(name)
    time.sleep(0.6)  # stages are counted twice a second
    before, found = metric(address, NETWORK), turns.wrk(name, file, 2)
    time.sleep(0.6)
    return 1 - (metric(address, NETWORK) - before) / found["requests"] * found["rps"]


def main():
    parser = harness.parser(__doc__)
    parser.add_argument(
        "--models", nargs="+", default=[*MAIN, "deepfm", "wide_deep", "dcn_1", "dcn", "autoint", "dien"]
    )
    parser.add_argument("--candidates", nargs="+", type=int, default=[20, 100, 500], help="minor models use the last")
    parser.add_argument("--rounds", type=int, default=5, help="the number of one-second turns for each service")
    parser.add_argument("--seconds", type=int, default=4, help="how long latency is measured at half load")
    options = parser.parse_args()
    folder = harness.workload_folder(REFERENCE, options.folder)
    with harness.empty_redis() as (store, scratch):
        fill_baseline(folder, store)
        harness.run(*RANKD, "load", "--config", folder / "counting.toml", RANKD_STORE=store)
        line("model", "candidates", "service", "requests/s", "over the fastest peer", "p50 ms", "p99 ms", "µs outside")
        for model in options.models:
            contest(folder, scratch, store, model, options)


if __name__ == "__main__":
    main()
