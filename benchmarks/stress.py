"""Overload, outages, swaps and kills, on real processes on loopback, with default settings.

The service has one core, and the callers and Redis the others. The model is FiBiNET with its defaults on the simulated
site, and a request has 100 candidates. Loads and capacities follow the speed of the service's core; see core_speed.py.
"""

import argparse
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import redis

from benchmarks.core_speed import gauging
from rankd.api.connections import grow_descriptor_table, raise_descriptor_limit
from rankd.registry.versions import ModelRegistry
from rankd_training.config import Config
from rankd_training.jobs.load import load
from tests.bundles.damage import DAMAGE, republish
from tests.processes import PATIENT, eventually, free_port, metric, rankd, redis_command, running, service
from tests.sites import write_site
from tests.stress.cluster import cluster, has_failed_over, url_of
from tests.stress.crashes import Crashing
from tests.stress.traffic import Traffic, megabytes, p99, requests

CORES, BODIES, missed = sorted(os.sched_getaffinity(0)), requests(200, 100), []
PROBES = "/healthz", "/metrics"
# Capacity and overload are measured in so many turns. From one turn, the share of capacity varies by a fifth.
TURNS = 5


def check(what, value, target, met):
    missed.extend([what] * (not met))
    print(f"| {what} | {value} | {target} | {'met' if met else 'MISSED'} |", flush=True)


@contextmanager
def serving(url, models=None):
    os.sched_setaffinity(0, CORES[:1])
    with (
        service(models=models or SITE / "models_store", store=url, **dict.fromkeys(PATIENT)) as http,
        gauging(CORES[0]) as core,
    ):
        os.sched_setaffinity(0, CORES[1:])
        http.traffic = Traffic(http.base_url.port, BODIES, core=core)
        http.traffic.capacity(1)
        http.capacity = http.traffic.capacity(3)
        yield http


def redis_on(port, folder):
    return running([*redis_command(folder), "--port", port, "--appendonly", "yes"], port, stdout=subprocess.DEVNULL)


@contextmanager
def loaded(folder):
    with redis_on(port := free_port(), folder) as server:
        load(Config(SITE / "rankd.toml"), url := f"redis://127.0.0.1:{port}")
        yield url, port, server


def failures(answers):
    return sum(answer.status != 200 for answer in answers)


def spare_capacity(http):
    worker = psutil.Process(http.pid)
    with http.traffic.arriving(http.capacity / 2) as answers:
        for stall in (0.1, 0.2, 0.4):
            time.sleep(1.5)
            worker.suspend()
            time.sleep(stall)
            worker.resume()
        time.sleep(1.5)
    check("Half load, with stalls of 100 to 400 ms: refused", failures(answers), 0, not failures(answers))


def triple_load(name, http, traffic):
    capacities, answers, seconds, memory, health = [traffic.capacity(2)], [], 0, [], []
    for _ in range(TURNS):
        start = traffic.core.elapsed()
        with traffic.arriving(3 * np.mean(capacities)) as found:
            for _ in range(5):
                time.sleep(1)
                memory.append(megabytes(http.pid))
                health += [http.get(path).raise_for_status().elapsed.total_seconds() for path in PROBES]
        answers += found
        seconds += traffic.core.elapsed() - start
        capacities.append(traffic.capacity(2))
    capacity = np.mean(capacities)
    share = (len(answers) - failures(answers)) / seconds / capacity
    check(f"{name}: answers over capacity", f"{share:.0%}", "> 80%", share > 0.8)
    check(f"{name}: their p99", f"{p99(answers):.0f} ms", "< 100 ms", p99(answers) < 100)
    check(f"{name}: memory", f"{memory[1]:.0f} to {memory[-1]:.0f} MB", "flat", memory[-1] < 1.05 * memory[1])
    check(f"{name}: slowest health or metrics", f"{max(health) * 1000:.0f} ms", "< 250 ms", max(health) < 0.25)


def large_overload(http):
    """Each caller sends its next request as soon as it has an answer or a refusal."""
    traffic = Traffic(http.base_url.port, requests(20, 1000, items=1000), core=http.traffic.core)
    traffic.capacity(0.5, 4)
    capacities, rates, answers = [traffic.capacity(2, 4)], [], []
    for _ in range(TURNS):
        rates.append(traffic.capacity(4, 256))
        answers += traffic.answers
        capacities.append(traffic.capacity(2, 4))
    capacity, rate, name = np.mean(capacities), np.mean(rates), "256 callers with 1,000 candidates"
    check(f"{name}: answers over capacity", f"{rate / capacity:.0%}", "> 80%", rate > 0.8 * capacity)
    check(f"{name}: their p99", f"{p99(answers):.0f} ms", "< 250 ms", p99(answers) < 250)


def beside_large_bodies(http):
    title = "derby final goal coach vote budget election " * 20
    candidates = [{"id": k, "features": {"title": f"{k} {title}"}} for k in range(10_000)]
    events = [{"type": "click", "user_id": k, "item_id": k % 200} for k in range(100_000)]
    cases = {
        "10,000 candidates with long titles": ("POST", "/v1/rank", {"candidates": candidates}),
        "a PUT of 10,000 items with long titles": ("PUT", "/v1/items", {"items": candidates}),
        "100,000 events": ("POST", "/v1/events", {"events": events}),
    }
    for name, (method, path, body) in cases.items():
        content = json.dumps(body).encode()
        with http.traffic.arriving(http.capacity / 4) as answers:
            http.request(method, path, content=content).raise_for_status()
        figures, met = f"{failures(answers)} failed, p99 {p99(answers):.0f} ms", p99(answers) < 250
        check(f"Small requests beside {name}", figures, "0, < 250 ms", met and not failures(answers))


def overload(folder):
    with loaded(folder) as (url, _, _), serving(url) as http:
        spare_capacity(http)
        for name, reuse in {"3x load": True, "3x load, a connection for each": False}.items():
            triple_load(name, http, Traffic(http.base_url.port, BODIES, reuse=reuse, core=http.traffic.core))
        with http.traffic.arriving(http.capacity / 4) as answers:
            for k in range(10):
                http.post("/v1/rank", json={"candidates": list(range(k * 10_000, (k + 1) * 10_000))}).raise_for_status()
        check(
            "Small requests beside 10,000 new candidates",
            f"{failures(answers)} failed, p99 {p99(answers):.0f} ms",
            "0, < 100 ms",
            p99(answers) < 100 and not failures(answers),
        )
        large_overload(http)


def outage(name, http, fault):
    """`fault` returns once the store is back."""
    with http.traffic.arriving(http.capacity / 2) as answers:
        time.sleep(0.5)
        start = time.monotonic()
        fault()
        back = time.monotonic()
        time.sleep(3)
    during = [answer for answer in answers if start <= answer.sent <= back]
    whole = max(answer.sent for answer in answers if answer.degraded) - back
    figures = f"{failures(answers)} failed, p99 {p99(during):.0f} ms, whole after {max(0, whole):.2f} s"
    check(name, figures, "0, < 100 ms, < 2 s", not failures(answers) and p99(during) < 100 and whole < 2)


def outages(folder):
    with loaded(folder) as (url, port, server), serving(url) as http, ExitStack() as stack:

        def freeze(process, then=lambda: time.sleep(3)):
            process.send_signal(signal.SIGSTOP)
            then()
            process.send_signal(signal.SIGCONT)

        def kill():
            server.kill()
            time.sleep(3)
            servers.append(stack.enter_context(redis_on(port, folder)))

        servers = []
        outage("Redis killed for 3 s", http, kill)
        outage("Redis frozen for 3 s", http, lambda: freeze(servers[0]))
    for program, fault in {"redis-server": signal.SIGKILL, "valkey-server": signal.SIGSTOP}.items():
        (folder / program).mkdir()
        with cluster(folder / program, program, 3000) as nodes:
            load(Config(SITE / "rankd.toml"), url_of(nodes))

            def fail_over(nodes=nodes, fault=fault):
                nodes[0].process.send_signal(fault)
                eventually(lambda: has_failed_over(nodes, nodes[0]))

            with serving(url_of(nodes)) as http:
                outage(f"Failover in a cluster of {program}, after {fault.name}", http, fail_over)
            nodes[0].process.kill()


def swaps(folder):
    subprocess.run(["cp", "-r", SITE / "models_store", models := folder / "models"], check=True)
    store, versions = ModelRegistry(models), [republish(models) for _ in range(100)]
    store.pin("main", store.versions("main")[0])
    served = 'rankd_model_loads_total{model="main",outcome="served"}'
    with loaded(folder) as (url, _, _):
        with serving(url, models) as http:
            quiet, busy, memory = [], [], megabytes(http.pid)
            for start in range(0, 100, 10):  # in turns, since the machine's own speed varies
                rate, began = http.traffic.capacity(1) / 2, time.monotonic()
                with http.traffic.arriving(rate) as answers:
                    for version in versions[start : start + 10]:
                        store.write_metadata("main/PIN", version.encode())
                        eventually(
                            lambda v=version: http.post("/v1/rank", json={"candidates": []}).json().get("version") == v
                        )
                busy += answers
                # Arrivals follow one seeded schedule, so a quiet turn of the same length meets the same bursts.
                with http.traffic.arriving(rate) as answers:
                    time.sleep(time.monotonic() - began)
                quiet += answers
            time.sleep(2)
            count, after = metric(http, served) - 1, megabytes(http.pid)
            check(
                f"{count:.0f} swaps at half load: failed",
                f"{failures(busy)}, and {failures(quiet)} without swaps",
                0,
                count == 100 and not failures(busy),
            )
            check(
                "Their p99 over the quiet one",
                f"{p99(busy):.1f} / {p99(quiet):.1f} ms",
                "≤ 1.5x",
                p99(busy) <= 1.5 * p99(quiet),
            )
            check("Memory", f"{memory:.0f} to {after:.0f} MB", "within 10%", after < 1.1 * memory)
            store.unpin("main")
            for damage in DAMAGE.values():
                republish(models, damage)
            eventually(lambda: len(http.get("/v1/models").json()["rejected"]) == len(DAMAGE))
            live = [http.post("/v1/rank", json={"candidates": [1]}).json()["version"]]
        with serving(url, models) as http:
            live.append(http.post("/v1/rank", json={"candidates": [1]}).json()["version"])
    check(
        f"{len(DAMAGE)} kinds of damaged bundle, and a restart",
        "the old one serves" if set(live) == {versions[-1]} else live,
        "",
        set(live) == {versions[-1]},
    )


def audit(name, system):
    lost, repeated, broken, bundles = system.audit()
    figures = f"of {len(system.acknowledged):,} events {lost} lost and {repeated} repeated"
    figures += f"; of {bundles} bundles {broken} broken"
    check(name, figures, "0, 0, 0", bundles and not (lost or repeated or broken))


def kills(folder):
    os.sched_setaffinity(0, CORES)
    with loaded(folder) as (url, _, _):
        for name, store in {"Redis": url, "SQLite": "store.sqlite"}.items():
            (folder / name).mkdir()
            with Crashing(folder / name, store) as system:
                for victim in np.random.default_rng(0).permutation(["worker"] * 10 + ["service"] * 9 + ["trainer"] * 6):
                    system.crash(victim)
                system.wait_for_events()
            audit(f"25 kills on {name}", system)


def full_disk(folder):
    os.sched_setaffinity(0, CORES)
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=100m", "tmpfs", folder]).returncode:
        return check("A full disk", "not run: mounting a small one needs root", "", False)
    try:
        with Crashing(folder, "store.sqlite") as system:
            for _ in range(2):
                system.wait_for_a_period()
                with suppress(OSError), (folder / "ballast").open("wb", buffering=0) as file:
                    while True:
                        file.write(bytes(4096))
                time.sleep(8)
                (folder / "ballast").unlink()
            system.wait_for_a_period()
            system.wait_for_events()
        audit(f"A full disk, twice, with {system.refused} writes refused", system)
    finally:
        subprocess.run(["umount", folder], check=True)


def bodies(folder):
    cases = {
        "100,000 candidates": json.dumps({"candidates": list(range(100_000))}).encode(),
        "100 MB": bytes(10**8),
        "5 MB of nesting": b'{"candidates": [1], "user": {"a": ' + b"[" * 5_000_000,
    }
    with loaded(folder) as (url, _, _), serving(url) as http:
        (worker := psutil.Process(http.pid)).rlimit(psutil.RLIMIT_AS, (worker.memory_info().vms + 300 * 10**6,) * 2)
        memory = megabytes(http.pid)
        for name, body in cases.items():
            reply = http.post("/v1/rank", content=body)
            seconds = reply.elapsed.total_seconds()
            check(
                name,
                f"{reply.status_code} in {seconds * 1000:.0f} ms",
                "4xx, < 1 s",
                reply.is_client_error and seconds < 1,
            )

        def stall(_):
            with socket.create_connection(("127.0.0.1", http.base_url.port)) as client:
                client.sendall(
                    b"POST /v1/rank HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999999\r\n\r\n" + bytes(9 * 10**6)
                )
                peaks.append(megabytes(http.pid))
                return int(client.recv(12)[9:])

        with ThreadPoolExecutor(100) as threads:
            peaks, start = [], time.monotonic()
            statuses = set(threads.map(stall, range(100)))
        figures = f"{sorted(statuses)} within {time.monotonic() - start:.1f} s, +{max(peaks) - memory:.0f} MB"
        check("100 bodies that stall after 9 MB", figures, "refused, < 300 MB", statuses <= {408, 503})
    with loaded(folder) as (url, _, _), serving(url) as http:
        beside_large_bodies(http)
    with serving(folder / "store.sqlite") as http:
        command = [Path(sys.executable).with_name("schemathesis"), "run", str(http.base_url.join("/openapi.json"))]
        done = subprocess.run(
            [*command, "--checks=not_a_server_error", "--max-examples=100"], cwd=folder, capture_output=True
        )
        count = metric(http, 'rankd_requests_total{route="/v1/events"')
        check(
            "schemathesis: server errors",
            f"{'some' if done.returncode else 'none'}",
            "none",
            not done.returncode and count > 0,
        )


def torchrun(folder):
    """Over several seeds: another order of rounding alone moves one run's AUC by more than the limit."""
    os.sched_setaffinity(0, CORES)
    write_site(folder, 12_000)
    text, env = (folder / "rankd.toml").read_text(), os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}

    def auc(processes, seed):
        (folder / "rankd.toml").write_text(f"{text}seed = {seed}\n")
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        command += ["-m", "rankd", "train", "--model=din", "--json", "--force", "--no-load"]
        output = subprocess.run(command, cwd=folder, env=env, capture_output=True, check=True).stdout
        return json.loads(output)["test"]["all"]["auc"]

    one, two = (np.array([auc(processes, seed) for seed in range(4)]) for processes in (1, 2))
    figures = " and ".join(f"{runs.mean():.4f} ({runs.min():.4f} to {runs.max():.4f})" for runs in (one, two))
    check(
        "Mean test AUC of one and of two torchrun processes", figures, "within 0.002", abs(np.mean(one - two)) <= 0.002
    )


def left_alone(_):
    """The long version of the stateful property test, on both stores at once."""
    os.sched_setaffinity(0, CORES)
    test = "tests/stress/test_left_alone.py::test_a_project_can_be_left_alone"
    env = os.environ | {"LEFT_ALONE_SIZE": (size := "12x40"), "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", "-n2", test], env=env, capture_output=True, text=True)
    print(done.stdout * bool(done.returncode), end="")
    figures = done.stdout.splitlines()[-1]
    check(f"Cases x steps of everything in any order: {size}", figures, "passed", not done.returncode)


def costs(folder):
    """What the sizing page is worked from."""
    with loaded(folder) as (url, _, server), serving(url) as http, redis.from_url(url) as client:

        def spent(work):
            def now():
                return np.array(
                    [
                        *(sum(psutil.Process(pid).cpu_times()[:2]) for pid in (http.pid, server.pid)),
                        client.info()["used_memory"],
                    ]
                )

            before, count = now(), work()
            time.sleep(1)
            worker, store, size = (now() - before) / count
            print(f"| {work.__name__} | worker {worker * 1e6:.0f} µs | Redis {store * 1e6:.0f} µs, {size:.0f} bytes |")

        def ranking():
            http.traffic.capacity(5)
            return len(http.traffic.answers) - failures(http.traffic.answers)

        def send(method, path, key, make, count=5000, batch=100):
            for start in range(0, count, batch):
                http.request(method, path, json={key: list(map(make, range(start, start + batch)))}).raise_for_status()
            return count

        def impression_of_ten():
            return send(
                "POST",
                "/v1/events",
                "events",
                lambda k: {
                    "type": "impression",
                    "user_id": k,
                    "request_id": os.urandom(16).hex(),
                    "item_ids": [f"a{(k + j) % 200}" for j in range(10)],
                },
                20_000,
            )

        def click():
            return send(
                "POST",
                "/v1/events",
                "events",
                lambda k: {"type": "click", "user_id": k // 50, "item_id": f"item{k}"},
                20_000,
            )

        def profile_of_ten():
            return send(
                "PUT", "/v1/users", "users", lambda k: {"id": k, "features": {f"field{j}": f"v{k}" for j in range(10)}}
            )

        for work in (ranking, impression_of_ten, click, profile_of_ten):
            spent(work)
        for name in ("user", "did", "click", "seen"):
            sizes = [client.memory_usage(key) for key in client.keys(f"rankd:*:{name}:*")[-400:]]
            print(f"| a key of {name} | {np.median(sizes):.0f} bytes, at most {max(sizes)} |")


if __name__ == "__main__":
    parts = {
        part.__name__: part
        for part in (overload, outages, swaps, kills, full_disk, bodies, torchrun, left_alone, costs)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--site", type=Path, help="keep the trained site here, for the next run")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        if not ((SITE := options.site or Path(scratch, "site")) / "models_store").exists():
            write_site(SITE)
            text = (SITE / "rankd.toml").read_text().replace("enabled = false", "enabled = true")
            (SITE / "rankd.toml").write_text(text.replace("hidden = [128, 128]\nepochs = 4", "epochs = 1"))
            rankd("train", "--no-load", cwd=SITE)
        raise_descriptor_limit()
        grow_descriptor_table(4000)
        gc.freeze()  # a full collection over torch's modules would hold back the arrivals, and then send them at once
        for name in options.only:
            (folder := Path(scratch, name)).mkdir()
            parts[name](folder)
    sys.exit(f"Missed: {'; '.join(missed)}" if missed else 0)
