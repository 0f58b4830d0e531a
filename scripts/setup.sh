# Sourced by scripts/demo and scripts/test: enters the checkout and its virtual environment, .venv.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

fail() {
    echo "error: $*" >&2
    exit 2
}

find_python() {
    for candidate in ${PYTHON:-} python3 python python3.14 python3.13 python3.12 python3.11; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    fail "Python 3.11 or later is needed. Install it (https://www.python.org), or name it in PYTHON."
}

if ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
    python=$(find_python)
    echo "Making a virtual environment in .venv" >&2
    "$python" -m venv --clear .venv ||
        fail "Python could not make a virtual environment. On Debian or Ubuntu: sudo apt install python3-venv"
fi
export PATH="$PWD/.venv/bin:$PATH"
# Modules are compiled on first use, not all of them by pip. That pays only if Python may keep the result.
unset PYTHONDONTWRITEBYTECODE

pip_install() {
    echo "Installing ${*: -1}" >&2
    python -m pip install --quiet --disable-pip-version-check --no-compile "$@"
}
