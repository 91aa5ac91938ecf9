"""Measure what tracing costs besides step time, on the `ppo` workload.

    python footprint.py [--probe native] [--steps 20000]

Prints one JSON object: the seconds that install() takes, the memory that tracing adds at each
quarter of the run over an untraced twin, the records lost, and the records that the daemon stores
for each second of its CPU time. It reads /proc, so it needs Linux.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def megabytes(pid: int | str) -> float:
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def work(probe: str, steps: int) -> None:
    import torch
    from workloads import WORKLOADS

    torch.set_num_threads(1)
    torch.manual_seed(0)
    start = time.perf_counter()
    if probe != "none":
        import tracer

        tracer.install(probe=probe)
    seconds, step, memory = time.perf_counter() - start, WORKLOADS["ppo"](), []
    for _ in range(4):
        for _ in range(steps // 4):
            step()
        memory.append(megabytes("self"))
    print(json.dumps({"seconds": seconds, "memory": memory}))


def output_of(*command: str) -> dict | list:
    return json.loads(subprocess.check_output([sys.executable, *command]))


def nandbg(*arguments: str) -> dict | list:
    return output_of("-m", "nandbg", *arguments, "--format", "json")


def measure(probe: str, steps: int) -> dict:
    nandbg("doctor")  # builds the native probe
    daemon = nandbg("daemon", "start")["pid"]
    try:
        plain = output_of(__file__, "--worker", "--probe", "none", "--steps", str(steps))
        before = cpu_seconds(daemon)
        traced = output_of(__file__, "--worker", "--probe", probe, "--steps", str(steps))
        spent, daemon_memory = cpu_seconds(daemon) - before, megabytes(daemon)
    finally:
        nandbg("daemon", "stop")
    [stored] = nandbg("query", "SELECT sum(next_record - 1) AS records FROM raw.processes")
    [run] = nandbg("runs")
    return {
        "install_seconds": round(traced["seconds"], 2),
        "added_megabytes": [
            round(a - b) for a, b in zip(traced["memory"], plain["memory"], strict=True)
        ],
        "records": stored["records"],
        "lost_records": run["lost_records"],
        "records_per_daemon_cpu_second": round(stored["records"] / spent),
        "daemon_megabytes": round(daemon_memory),
        "file_bytes_per_record": round(Path(run["path"]).stat().st_size / stored["records"], 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--probe", default="native")
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        work(options.probe, options.steps)
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as store:
        os.environ["NANDBG_DIR"] = store
        print(json.dumps(measure(options.probe, options.steps)))


if __name__ == "__main__":
    main()
