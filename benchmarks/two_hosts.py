"""Training and Ray grading across two network namespaces, with a worker killed midway. Needs root and `ip`.

    .venv/bin/python benchmarks/two_hosts.py

Each namespace has a training process and a Ray node, and no route but to the other. The run, on a tiny random
model, is compared with the same run in one process.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import redink

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

ADDRESSES = ("10.77.0.1", "10.77.0.2")
HEAD = f"{ADDRESSES[0]}:6379"
REWARD = """
import os, zlib
from pathlib import Path

def reward(completions, trainer_state, **_):
    here, host = Path(__file__).parent, os.environ.get("HOST")
    (here / f"graded-on-{host}").touch()
    if host == "1" and trainer_state.global_step >= 2 and not (here / "killed").exists():
        (here / "killed").touch()
        os.kill(os.getpid(), 9)
    return [zlib.crc32(str(completion).encode()) / 2**32 for completion in completions]
"""


def train(folder, **keys):
    recipe = {
        "model": folder / "model",
        "data": folder / "tasks.jsonl",
        "algorithm": "ppo",
        "rewards": {"toy": f"{folder}/reward.py:reward"},
        "steps": 5,
        "rollout": {"prompts": 6, "group": 4, "max_tokens": 8},
        "optim": {"lr": 1e-3, "eps": 1e-3},
    }
    return redink.train(recipe, **keys).path


def be_a_host(folder, host):
    import ray
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    own = {"node_ip_address": ADDRESSES[host], "num_cpus": 2, "object_store_memory": 10**8}
    own |= {"gcs_address": HEAD} if host else {"gcs_server_port": 6379}
    while host and not (folder / "ready-0").exists():
        time.sleep(0.2)
    # Without the head's API server, which asks cloud metadata services where it is running.
    with mock.patch.object(Node, "start_api_server"):
        Node(RayParams(include_dashboard=False, **own), head=not host)
    (folder / f"ready-{host}").touch()
    while not (folder / "ready-1").exists():
        time.sleep(0.2)
    ray.init(address=HEAD, _node_ip_address=ADDRESSES[host], logging_level="error")
    train(folder, out=folder / "two", parallel="fsdp", ray=HEAD)
    ray.shutdown()
    (folder / f"done-{host}").touch()
    while not (folder / f"done-{1 - host}").exists():  # the other still needs this one's node
        time.sleep(0.2)


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


def main():
    from tiny import save_tiny_model
    from toy import lines, untimed_metrics, write_tasks

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        save_tiny_model(folder / "model")
        write_tasks(folder / "tasks.jsonl")
        (folder / "reward.py").write_text(REWARD)
        names = [f"redink-{os.getpid()}-{host}" for host in range(2)]
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/30", "dev", "wire")
            for device in ("lo", "wire"):
                ip("-n", name, "link", "set", device, "up")
        common = {"WORLD_SIZE": "2", "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500"}
        common |= {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1", "RAY_USAGE_STATS_ENABLED": "0"}
        common["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # so that Ray uses the addresses that it is given
        hosts = []
        for host, name in enumerate(names):
            command = ["ip", "netns", "exec", name, sys.executable, __file__, folder, str(host)]
            hosts.append(
                subprocess.Popen(command, env=os.environ | common | {"RANK": str(host), "HOST": str(host)})
            )
            stack.callback(hosts[-1].terminate)
        assert [host.wait(500) for host in hosts] == [0, 0]

        print("graded on hosts:", sorted(path.name[-1] for path in folder.glob("graded-on-*")))
        print("a worker was killed:", (folder / "killed").exists())
        runs = train(folder, out=folder / "one"), folder / "two"
        one, two = ([e for f in sorted(run.glob("episodes/*")) for e in lines(f)] for run in runs)
        same = sum(
            (a["tokens"], a["score"]) == (b["tokens"], b["score"]) for a, b in zip(one, two, strict=True)
        )
        print(f"answers with the same tokens and score as in one process: {same} of {len(one)}")
        steps = zip(*map(untimed_metrics, runs), strict=True)
        print(f"largest difference in any metric: {max(abs(a[k] - b[k]) for a, b in steps for k in a):.1g}")


if __name__ == "__main__":
    be_a_host(Path(sys.argv[1]), int(sys.argv[2])) if sys.argv[1:] else main()
