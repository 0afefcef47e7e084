# shellcheck shell=bash disable=SC2034
# What install, quickstart, lint and test share.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python_env=${MUONSHARD_PYTHON_ENV:-${XDG_CACHE_HOME:-$HOME/.cache}/muonshard/python}
export MUONSHARD_PYTHON_ENV=$python_env
# Each release of clang-format and clang-tidy judges code a little differently.
llvm=14

# Prints the comment that heads the running script, and exits.
usage() {
  sed -n '2,/^[^#]/s/^# \?//p' "$0"
  [[ ${1:-} == -h || ${1:-} == --help ]] || exit 2
  exit 0
}

# Configures a preset of CMakePresets.json, and builds its folder or the given targets.
build() {
  local preset=$1 folder=$2
  (cd "$root" && cmake --preset "$preset" --log-level=WARNING >/dev/null) &&
    ninja -C "$root/$folder" -j "$(nproc)" "${@:3}"
}

# Runs every named function even if one fails, then prints each one's outcome and time.
run_parts() {
  local part start outcome summary="" status=0
  for part; do
    echo "==== $part"
    start=$SECONDS outcome=ok
    "part_$part" || outcome=FAILED status=1
    summary+=$(printf '\n%-14s %-7s %4d s' "$part" "$outcome" $((SECONDS - start)))
  done
  echo "$summary"
  return $status
}
