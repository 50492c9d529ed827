# Sourced by the scripts beside it: makes or reuses the virtual environment, and puts it on the PATH.
# GRADSYNC_VENV chooses another one, such as one with another PyTorch.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
venv=${GRADSYNC_VENV:-${XDG_CACHE_HOME:-$HOME/.cache}/gradsync/venv}
[ -x "$venv/bin/python" ] || python3 -m venv "$venv"
export PATH=$venv/bin:$PATH PYTHONPYCACHEPREFIX=$venv/bytecode

# need PACKAGE...: installs those that are missing, and leaves the versions of the others alone.
need() {
  python - "$@" <<'PYTHON' || python -m pip install --quiet --no-compile "$@"
import importlib.util, sys
sys.exit(any(importlib.util.find_spec(name.replace("-", "_")) is None for name in sys.argv[1:]))
PYTHON
}

# Installs examples/python, unless it was installed from these sources and for this PyTorch.
install_gradsync() {
  need torch numpy ninja setuptools wheel
  local stamp=$venv/gradsync.sum sum
  sum=$({
    python -c 'from importlib.metadata import version; print(version("torch"))'
    echo "${GRADSYNC_CUDA:-} ${CXXFLAGS:-}"
    cd "$root" && find include examples/python/{csrc,src/gradsync,setup.py,pyproject.toml} \
      -type f -not -name '*.pyc' | sort | xargs sha256sum
  } | sha256sum)
  [ "$(cat "$stamp" 2>/dev/null)" != "$sum" ] || return 0
  python -m pip install --quiet --no-build-isolation --no-deps --force-reinstall \
    "$root/examples/python"
  echo "$sum" >"$stamp"
}

torch_folder() {
  python -c 'from importlib.util import find_spec; print(*find_spec("torch").submodule_search_locations)'
}
