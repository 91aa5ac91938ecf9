"""Installing the package as a user would: python installs.py wheel|git FOLDER.

The new environment borrows this one's dependencies, but not its editable nandbg.
"""

import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    subprocess.run([str(part) for part in command], check=True, **options)


def copy_checkout(target):
    """What git would have after committing everything, so that local edits are tested."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if name and (ROOT / name).exists():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, target / name, follow_symlinks=False)


def install(how, folder, with_probe=False):
    """Returns the new environment's bin folder. The probe is this environment's own."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "nandbg")
        copy_checkout(source)
        if with_probe:
            prebuild = "nandbg.tracer._probes.native.prebuild"
            run(sys.executable, "-m", prebuild, source / "tracer" / "_probes" / "native")
        if how == "wheel":  # by way of the sdist, which must be complete too
            run(sys.executable, "-m", "build", "--no-isolation", source, stdout=subprocess.DEVNULL)
            [target] = source.glob("dist/*.whl")
        else:
            author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
            for command in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "test"]):
                run("git", *command, cwd=source)
            target = f"git+{source.as_uri()}"
        pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
        run(*pip, "install", "--quiet", "--no-deps", target)
    [packages] = folder.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib") + "\n")
    return folder / "bin"


if __name__ == "__main__":
    install(sys.argv[1], Path(sys.argv[2]))
