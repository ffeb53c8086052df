"""A real Redis Cluster of three primaries and their replicas, on loopback."""

import subprocess
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import redis

from tests.processes import eventually, free_port, running


@contextmanager
def cluster(folder, program="redis-server", node_timeout=1000, replicas=3):
    with ExitStack() as stack:
        nodes = []
        for k in range(3 + replicas):
            port, bus = free_port(), free_port()
            options = {"bind": "127.0.0.1", "port": port, "cluster-port": bus, "cluster-enabled": "yes", "save": ""}
            options |= {"dir": folder, "cluster-config-file": f"{k}.conf", "dbfilename": f"{k}.rdb"}
            options |= {"cluster-node-timeout": node_timeout, "repl-diskless-sync-delay": 0}
            command = [program, *(word for name, value in options.items() for word in (f"--{name}", value))]
            process = stack.enter_context(running(command, port, stdout=subprocess.DEVNULL))
            client = stack.enter_context(redis.from_url(f"redis://127.0.0.1:{port}", decode_responses=True, protocol=2))
            client.response_callbacks.clear()
            nodes.append(SimpleNamespace(port=port, bus=bus, process=process, run=client.execute_command))
        for k, node in enumerate(nodes[:3]):
            node.run("CLUSTER", "ADDSLOTSRANGE", k * 16384 // 3, (k + 1) * 16384 // 3 - 1)
        for node in nodes[1:]:
            node.run("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, nodes[0].bus)
        eventually(lambda: all(n.run("CLUSTER", "NODES").count("master") == len(nodes) for n in nodes))
        for primary, replica in zip(nodes[:replicas], nodes[3:], strict=True):
            replica.run("CLUSTER", "REPLICATE", primary.run("CLUSTER", "MYID"))
        eventually(lambda: all(n.run("CLUSTER", "NODES").count("slave") == replicas for n in nodes) and is_up(nodes))
        eventually(lambda: all("master_link_status:up" in node.run("INFO", "replication") for node in nodes[3:]))
        yield nodes


def is_up(nodes):
    return all("cluster_state:ok" in node.run("CLUSTER", "INFO") for node in nodes)


def has_failed_over(nodes, dead):
    """The replica of a primary that is gone has taken its place, and all the others know."""
    others = [node for node in nodes if node is not dead]
    return all(str(dead.port) not in str([part[2] for part in n.run("CLUSTER", "SLOTS")]) for n in others) and is_up(
        others
    )


def url_of(nodes):
    return "redis://" + ",".join(f"127.0.0.1:{node.port}" for node in nodes[:2])
