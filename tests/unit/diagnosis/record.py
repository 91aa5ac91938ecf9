"""Records again the traces and the evidence that this folder's tests read.

    python tests/unit/diagnosis/record.py NAME...     # from programs.toml or reasons.toml
    UPDATE_GOLD=1 pytest tests/unit/diagnosis         # then rewrite what they are compared with

A change to the wording needs only the second command. Read the diff of gold/ either way.
"""

import json
import lzma
import shutil
import sys
import sysconfig
import tempfile
import tomllib
from pathlib import Path

import duckdb

from nandbg._diagnosis.diagnose import facts_of
from nandbg._reading import evidence
from nandbg._reading.runs import OpenRun
from nandbg._store.layout import Store

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1] / "support"))
from programs import ROOT, WarmPython, program, stop_daemon  # noqa: E402

PROGRAMS = tomllib.loads((HERE / "programs.toml").read_text())
REASONS = tomllib.loads((HERE / "reasons.toml").read_text())
BEFORE_A_REASON = """\
weight = nn.Parameter(torch.ones(()))
optimizer = torch.optim.SGD([weight], 0.1)
def x(*values): return torch.tensor(values, dtype=torch.float32) * weight
def harm(y): y.sum().backward(); optimizer.step()
"""
SITE_FIELDS = ("phase", "op", "node", "forward_op", "via", "name", "region", "line")


def store_trace(result, target):
    """Without this machine's names, in a new file, since an old one keeps what was overwritten."""
    copy, clean = result.folder / "copy.duckdb", result.folder / "clean.duckdb"
    shutil.copy(result.path, copy)
    folders = {
        result.folder: "/project",
        Path(duckdb.__file__).parents[1]: "/python3.11/site-packages",
        Path(sysconfig.get_path("stdlib")): "/python3.11",
        ROOT: "/nandbg",
    }
    with duckdb.connect(copy) as database:
        for real, shown in folders.items():
            database.execute("UPDATE raw.frames SET file = replace(file, ?, ?)", [str(real), shown])
            replaced = "UPDATE raw.replays SET details = replace(details, ?, ?)"
            database.execute(replaced, [str(real), shown])
        database.execute("""
            UPDATE raw.processes SET host = 'host', pid = 100 + process, uid = 'uid' || process,
                command = 'python train.py', launched_as = NULL, stderr = 'terminal'""")
        database.execute(f"ATTACH '{clean}' (STORAGE_VERSION 'v1.4.0')")
        database.execute("COPY FROM DATABASE copy TO clean")
        for [table] in database.sql("SHOW TABLES FROM raw").fetchall():
            rows = str(database.sql(f"FROM raw.{table}").fetchall())
            assert not [real for real in folders if str(real) in rows], table
    target.write_bytes(lzma.compress(clean.read_bytes()))


def evidence_in(result):
    """What the first incident's reason is chosen from."""
    with OpenRun(result.path) as run:
        incident = evidence.incidents(run)[0]
        causes = evidence.causes(run, [incident["id"]])[incident["id"]]
        facts = facts_of(run, causes, incident)
    for cause in causes:
        cause.birth["details"].pop("arrival", None)  # it holds the time
    return {
        "causes": [
            {"birth": c.birth, "site": {name: c.site[name] for name in SITE_FIELDS if c.site[name]}}
            for c in causes
        ],
        "dropped_by": facts.dropped_by and {**facts.dropped_by, "file": "train.py"},
        "hops": [[{"op": hop["op"], "phase": hop["phase"]} for hop in c.hops] for c in causes],
        "made_of": facts.made_of,
        "read_by": facts.read_by,
    }


def record(names, python, folder):
    file = HERE / "reasons.json"
    recorded = json.loads(file.read_text()) if file.exists() else {}
    for name in names:
        if name in PROGRAMS:
            source, environment = PROGRAMS[name]["source"], PROGRAMS[name].get("environment", {})
            store = folder / name / "store"  # its daemon lets go of the file when it is stopped
            result = python.run(
                folder / name, program(source), NANDBG_DIR=str(store), **environment
            )
            stop_daemon(result.store)
            store_trace(result, HERE / "gold" / f"{name}.duckdb.xz")
        else:
            result = python.run(folder / name, program(BEFORE_A_REASON + REASONS[name]))
            recorded[name] = evidence_in(result)
            lines = [
                f"{json.dumps(c)}: {json.dumps(recorded[c])}" for c in REASONS if c in recorded
            ]
            file.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        print(
            f"{name}: {result.why.verdict if name in PROGRAMS else result.why.reason}", flush=True
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        warm = WarmPython(Store.at(Path(scratch, "store")))
        try:
            record(sys.argv[1:], warm, Path(scratch))
        finally:
            warm.close()
