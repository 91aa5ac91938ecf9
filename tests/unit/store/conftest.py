import os

import pytest


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("NANDBG", "SLURM"))]:
        monkeypatch.delenv(name)
