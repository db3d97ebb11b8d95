# Sourced by the scripts that test another platform under emulation, on Debian for x86-64.
# They set `work`, a folder that keeps that platform's Python and kernels from one run to the next.
root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
export NUMBA_CACHE_DIR=$work/kernels # Compiling takes most of the time.

require() {
    for program in micromamba "${@:2}"; do
        command -v "$program" >/dev/null && continue
        echo "$program is missing. Install micromamba, and from Debian: $1" >&2
        exit 1
    done
}

# Arguments: conda's name for the platform, its site-packages, and pip's names for it.
install_python() {
    [ -d "$work/python" ] ||
        CONDA_OVERRIDE_GLIBC=2.36 micromamba create -q -y -p "$work/python" --platform "$1" -c conda-forge python=3.11
    python3 -m venv "$work/host"
    "$work/host/bin/pip" install -q Cython
    python3 -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
        <"$root/pyproject.toml" >"$work/wanted.txt"
    # pip takes its markers from this machine, so what only Windows needs is named too.
    printf '%s\n' colorama hypothesis openpyxl pandas pyreadstat pytest tzdata xlsxwriter >>"$work/wanted.txt"
    cmp -s "$work/wanted.txt" "$work/python/installed.txt" && return
    local tags=("${@:3}")
    "$work/host/bin/pip" install -q --upgrade --no-compile --target "$work/python/$2" --only-binary=:all: \
        --python-version 3.11 "${tags[@]/#/--platform=}" -r "$work/wanted.txt"
    cp "$work/wanted.txt" "$work/python/installed.txt"
}

# Builds a copy of the checkout, and enters it. Arguments: the extensions' suffix, and the compiler.
build_checkout() {
    rm -rf "$work/checkout"
    mkdir "$work/checkout"
    git -C "$root" ls-files -z --cached --others --exclude-standard |
        tar -C "$root" --null -T - -c | tar -C "$work/checkout" -x
    cd "$work/checkout"
    for source in $(find sdss_fast -name '*.pyx'); do
        "$work/host/bin/cython" "$source" -o extension.c
        "$2" extension.c -shared -O2 -Isdss_fast/include "${@:3}" -o "${source%.pyx}$1"
    done
}
