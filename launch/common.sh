# shellcheck shell=bash disable=SC2034
# What install, quickstart, lint, test and wheel share.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/muonshard
python_env=${MUONSHARD_PYTHON_ENV:-$cache/python}
export MUONSHARD_PYTHON_ENV=$python_env
# Each release of clang-format and clang-tidy judges code a little differently.
llvm=14

# Prints the comment that heads the running script, and exits.
usage() {
  sed -n '2,/^[^#]/s/^# \?//p' "$0"
  [[ ${1:-} == -h || ${1:-} == --help ]] || exit 2
  exit 0
}

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# Prints those of the packages that are not installed.
missing() {
  local installed package
  installed=$(dpkg-query -W -f '${db:Status-Status} ${Package} ${Provides},\n')
  for package; do
    grep -qE "^installed (.* )?${package//+/\\+}[ ,]" <<<"$installed" || echo "$package"
  done
}

apt_install() {
  local packages
  mapfile -t packages < <(missing "$@")
  ((${#packages[@]} > 0)) || return 0
  echo "Installing ${packages[*]}"
  # One unreachable third-party source fails the update, though the lists that matter are fresh.
  as_root apt-get update -qq || echo "Some package lists could not be updated." >&2
  as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq -y --no-install-recommends -o DPkg::Lock::Timeout=300 "${packages[@]}"
}

# Prints the path of micromamba, mamba or conda. Often they are shell functions, beside a variable.
find_conda() {
  type -P micromamba || type -P mamba || type -P conda || type -P "${MAMBA_EXE:-${CONDA_EXE:-}}"
}

# conda_provide FOLDER PACKAGE...: makes the folder an environment with these from conda-forge.
conda_provide() {
  local conda verb=create stamp=$1/.muonshard-packages
  [[ ! -e $stamp ]] || printf '%s\n' "${@:2}" | grep -qvxFf "$stamp" || return 0
  if ! conda=$(find_conda); then
    echo "This needs micromamba, mamba or conda on PATH." >&2
    return 1
  fi
  [[ ! -d $1/conda-meta ]] || verb=install
  echo "Installing into $1: ${*:2}"
  # --quiet would hide micromamba's errors too.
  "$conda" "$verb" -y -p "$1" --override-channels -c conda-forge "${@:2}" >/dev/null &&
    printf '%s\n' "${@:2}" >>"$stamp"
}

# Where launch/install could not use apt, it has put the compiler and the libraries here.
conda_tools=$cache/tools

use_conda_tools() {
  [[ -d $conda_tools/conda-meta && $PATH != "$conda_tools/bin:"* ]] || return 0
  export PATH=$conda_tools/bin:$PATH CC=$conda_tools/bin/gcc CXX=$conda_tools/bin/g++
  export CMAKE_PREFIX_PATH=$conda_tools MPI4PY_LIBMPI=$conda_tools/lib/libmpi.so
}
use_conda_tools

# Configures a preset of CMakePresets.json, and builds its folder or the given targets.
build() {
  local preset=$1 folder=$2
  (cd "$root" && cmake --preset "$preset" --log-level=WARNING >/dev/null) &&
    ninja -C "$root/$folder" -j "$(nproc)" "${@:3}"
}

# Runs every named function even if one fails, then prints each one's outcome and time. A function
# that cannot run here returns $skipped.
skipped=77
run_parts() {
  local part start outcome summary="" status=0
  for part; do
    echo "==== $part"
    start=$SECONDS outcome=ok
    "part_$part" || case $? in
    "$skipped") outcome=skipped ;;
    *) outcome=FAILED status=1 ;;
    esac
    summary+=$(printf '\n%-14s %-7s %4d s' "$part" "$outcome" $((SECONDS - start)))
  done
  echo "$summary"
  return $status
}
