"""Puts the probe for this Python and torch where a wheel will carry it. `make wheel` runs it.

It takes the folder of this package in the source that the wheel is built from.
"""

import shutil
import sys
from pathlib import Path

from nandbg.tracer._probes.native import build


def main(package: Path) -> None:
    built, wanted = build.built(insist=True), build.prebuilt_path()
    target = package / wanted.parent.name / wanted.name
    target.parent.mkdir(exist_ok=True)
    for suffix in (built.suffix, build.CHECKSUM):
        shutil.copyfile(built.with_suffix(suffix), target.with_suffix(suffix))
    print(target)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
