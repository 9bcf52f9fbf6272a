#!/bin/sh
# Build .venv with the package and its test tools. `make` calls this on first use, from the checkout's root.
set -eu

supported() {
    "$1" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))' 2>/dev/null
}

create() {
    for python in python3 python3.13 python3.12 python3.11 python; do
        supported "$python" && "$python" -m venv --clear .venv && return
    done
    # uv can fetch an interpreter, and needs no venv module.
    command -v uv >/dev/null && uv venv --clear --seed --python 3.12 .venv && return
    echo "error: Python 3.11, 3.12 or 3.13 with its venv module is needed; or pass PYTHON=... to make" >&2
    exit 1
}

if ! supported .venv/bin/python; then
    create
elif ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
    .venv/bin/python -m ensurepip
fi
echo "Installing into .venv. This happens once, and takes a few minutes." >&2
.venv/bin/python -m pip install --disable-pip-version-check --editable '.[dev]'
