"""A wheel that carries its probe, in an environment with no compiler."""

import hashlib
import json
import shutil
import subprocess

import pytest
from installs import install
from programs import ROOT, clean_environment

pytestmark = [pytest.mark.slow, pytest.mark.long]


def test_the_wheel_s_probe_is_used_while_it_fits(folder):
    programs = install("wheel", folder / "environment", with_probe=True)
    shutil.copy(ROOT / "examples" / "reinforce_softmax_clip.py", folder)
    slim = clean_environment(PATH=str(programs), XDG_CACHE_HOME=str(folder / "cache"))
    slim.pop("CXX", None)

    def run(*arguments):
        command = [programs / "nandbg", *arguments]
        return subprocess.run(command, cwd=folder, env=slim, capture_output=True, text=True)

    def probe():
        rows = json.loads(run("doctor", "--format", "json").stdout)
        return next(row["detail"] for row in rows if row["check"] == "probe")

    training = run("run", "reinforce_softmax_clip.py")
    assert "reinforce_softmax_clip.py:23\n23 |     log_probs = probs.log()" in training.stderr
    assert "probe" not in training.stderr.replace(str(folder), "")
    assert json.loads(run("runs", "--format", "json").stdout)[0]["probe"] == "native"

    [library] = folder.glob("environment/lib/python*/site-packages/nandbg/**/*.so")
    assert probe().endswith(str(library.parent))

    source = library.parents[1] / "scan.cpp"
    text = source.read_text()
    source.write_text(text + "\n")
    assert "there is no C++ compiler" in probe()

    source.write_text(text)
    library.write_bytes(b"for another machine")
    library.with_suffix(".sha256").write_text(hashlib.sha256(library.read_bytes()).hexdigest())
    assert "there is no C++ compiler" in probe()
