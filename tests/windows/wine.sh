#!/usr/bin/env bash
# Make a Windows Python with nandbg's dependencies, and a script that runs it under Wine.
# It needs Wine and micromamba. usage: wine.sh FOLDER
set -euo pipefail
folder=$(realpath -m "$1")
root=$(dirname "$0")/../..

[ -e "$folder/python.exe" ] || micromamba create -qy -p "$folder" --platform win-64 -c conda-forge python=3.11
mapfile -t needed < <(python3 -c '
import sys, tomllib
print(*tomllib.load(open(sys.argv[1], "rb"))["project"]["dependencies"], sep="\n")' "$root/pyproject.toml" | grep -v ^torch)
install() {
    python3 -m pip install --quiet --disable-pip-version-check --no-compile --platform win_amd64 \
        --python-version 3.11 --only-binary :all: --target "$folder/Lib/site-packages" "$@"
}
install --no-deps torch==2.13.0 # pip would take its dependencies to be those on Linux
install "${needed[@]}" fsspec jinja2 networkx sympy typing_extensions pip setuptools

cat >"$folder/wine" <<END
#!/bin/sh
export WINEPREFIX='$folder.prefix' WINEPATH='$folder;$folder/Library/bin' WINEDEBUG=-all
export WINEDLLOVERRIDES='mscoree,mshtml=;ucrtbase=n,b' KMP_AFFINITY=disabled
exec $(command -v /usr/lib/wine/wine64 wine | head -1) "\$@"
END
chmod +x "$folder/wine"
