# Sourced by the other scripts. PYTHON overrides the interpreter that it selects.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/pylstm
python_version=$(<"$root/.python-version") # the newest Python that onnxruntime and h5py have builds for
unset PYTHONDONTWRITEBYTECODE # without bytecode, each new process would compile torch's source again
export ORT_DISABLE_TELEMETRY=1 PIP_DISABLE_PIP_VERSION_CHECK=1

exit_with_error() {
    echo "$0: $1" >&2
    exit 1
}

# find_python VERSION: print the path of an interpreter of that minor version, from PATH, pyenv or uv.
find_python() {
    local candidate check='import sys; assert sys.version.startswith(sys.argv[1] + "."); print(sys.executable)'
    for candidate in "python$1" python3 "${PYENV_ROOT:-$HOME/.pyenv}/versions/$1"*/bin/python \
        "$(uv python find "$1" 2>/dev/null)"; do
        "$candidate" -c "$check" "$1" 2>/dev/null && return
    done
    exit_with_error "Python $1 was not found, and this script's libraries need it. Install it, for example with \
'uv python install $1' or 'pyenv install $1', or set PYTHON to its path."
}

python=${PYTHON:-$(find_python "$python_version")} || exit
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 14))' 2>/dev/null ||
    exit_with_error "PYTHON must be Python 3.14 or later, but '$python' is not."
python_tag=$("$python" -c 'import sys; print(sys.implementation.cache_tag)')

# use_environment DIRECTORY REQUIREMENTS: activate a virtual environment that has those requirements and this checkout.
# Each of the two is installed again only when the files that it depends on have changed.
use_environment() {
    local directory=$1 requirements=$root/requirements/$2 checksum
    if ! "$directory/bin/python" -c "import pip, sys; assert sys.implementation.cache_tag == '$python_tag'" 2>/dev/null; then
        "$python" -m venv --clear "$directory" ||
            exit_with_error "Python's venv module is missing. On Debian: apt install python3-venv."
    fi
    source "$directory/bin/activate"

    checksum=$(cat "$root"/requirements/*.txt | cksum)
    if [ "$(cat "$directory/$2.installed" 2>/dev/null)" != "$checksum" ]; then
        echo "Installing requirements/$2 into $directory" >&2
        python -m pip install --quiet --no-compile -r "$requirements"
        python -m pip install --quiet --no-deps -r "$root/requirements/no-deps.txt"
        echo "$checksum" >"$directory/$2.installed"
    fi

    checksum="$root $(cd "$root" && find cpp setup.py pyproject.toml -type f -exec cksum {} + | sort | cksum)"
    if [ "$(cat "$directory/pylstm.installed" 2>/dev/null)" != "$checksum" ] ||
        ! compgen -G "$root/pylstm/_cpu.$python_tag-*.so" >/dev/null; then
        command -v ${CXX:-c++} >/dev/null || exit_with_error "A C++ compiler is required. On Debian: apt install g++."
        echo "Compiling and installing pylstm" >&2
        python -m pip install --quiet --no-build-isolation --editable "$root"
        echo "$checksum" >"$directory/pylstm.installed"
    fi
    export PYTHONPATH=$root # in case another checkout shares the environment
}

# The test environment contains torch, so it is outside the checkout, where every clone reuses it.
use_test_environment() {
    use_environment "$cache/test-$python_tag" test.txt
}
