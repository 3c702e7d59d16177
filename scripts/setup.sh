#!/usr/bin/env bash
# Build .venv. Safe to repeat: it returns at once when nothing has changed.
#
# Where $PYTHON (default python3) already has a GPU stack, as in a ROCm image, that stack is kept and only what is
# missing is added. Anywhere else, .venv gets the CPU environment of src/rocm_rl/lock.txt, SGLang included.
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=$ROOT/.venv
LOG=$VENV/setup.log
cd "$ROOT"

wanted=$({ echo "$ROOT"; cat scripts/setup.sh src/rocm_rl/{lock.txt,cli/cpu_stack.py} pyproject.toml; } | cksum)
is_ready() { [[ -x $VENV/bin/python && $(cat "$VENV/ready" 2>/dev/null) == "$wanted" ]]; }
is_ready && exit 0
mkdir -p "$VENV"
exec 9>"$VENV/lock"
! command -v flock >/dev/null || flock 9
is_ready && exit 0

step() {
    echo "setup: $1"
    shift
    "$@" >>"$LOG" 2>&1 || { tail -n 20 "$LOG" && echo "error: setup failed. All its output is in $LOG" && exit 1; } >&2
}
pip_install() { "$VENV/bin/python" -m pip install --no-compile "$@"; }

has_gpu_stack() {
    "$1" - 2>/dev/null <<'PY'
import importlib.util, pathlib, runpy, sys
find = importlib.util.find_spec
build = runpy.run_path(str(pathlib.Path(find("torch").origin).with_name("version.py")))
sys.exit(not (build.get("hip") or (build.get("cuda") and find("sgl_kernel"))))
PY
}

keep_gpu_stack() {
    step "creating .venv on top of $1" "$1" -m venv "$VENV"
    # Not --system-site-packages: AMD's images keep their stack in a virtual environment, which that would not see.
    "$1" -c 'import site; [print(f"import site; site.addsitedir({path!r})") for path in site.getsitepackages()]' \
        >"$("$VENV/bin/python" -c 'import site; print(site.getsitepackages()[0])')/zz_gpu_stack.pth"
    # With every installed version pinned, pip can add packages and replace none.
    "$1" scripts/missing_packages.py --pins >"$VENV/pins.txt"
    local missing alone
    mapfile -t missing < <("$1" scripts/missing_packages.py)
    mapfile -t alone < <("$1" scripts/missing_packages.py --alone)
    ((${#missing[@]} == 0)) || step "adding ${missing[*]}" pip_install -c "$VENV/pins.txt" "${missing[@]}"
    ((${#alone[@]} == 0)) || step "adding ${alone[*]}" pip_install --no-deps "${alone[@]}"
    step "installing rocm-rl" pip_install --no-deps --editable .
}

install_cpu_lock() {
    local python
    for python in ${PYTHON:-python3 python3.12 python3.11} ""; do
        "$python" -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])' 2>/dev/null && break
    done
    [[ -n $python ]] || { echo "error: the CPU environment needs Python 3.11 or 3.12. Set PYTHON to one." >&2 && exit 1; }
    step "creating .venv (once; about five minutes and 3 GB)" "$python" -m venv "$VENV"
    step "installing torch, Ray, Megatron-Core and SGLang" "$VENV/bin/python" src/rocm_rl/cli/cpu_stack.py
    step "installing rocm-rl" pip_install --no-deps --no-build-isolation --editable .
    echo "setup: compiling bytecode"
    "$VENV/bin/python" -m compileall -q -j0 -x '/(tests?|multimodal_gen|rllib)/' "$VENV/lib" "$VENV/cpu-engine" src \
        >/dev/null 2>&1 || true # packages ship templates that are not valid Python
}

: >"$LOG"
if has_gpu_stack "${PYTHON:-python3}"; then keep_gpu_stack "${PYTHON:-python3}"; else install_cpu_lock; fi
echo "$wanted" >"$VENV/ready"
