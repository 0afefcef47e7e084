# shellcheck shell=bash
# For scripts that start real jobs and hurt them. $1 is the build's bin folder.
set -euo pipefail
bin=$(realpath "$1")
mpirun=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../../launch/local-mpirun")
work=$(mktemp -d)
saves=$work/saves
launcher=""
export OMPI_MCA_odls_base_sigkill_timeout=0

clean_up() {
  # shellcheck disable=SC2046
  [[ -z $launcher ]] || kill -KILL $(pgrep -P "$launcher") "$launcher" 2>/dev/null || true
  rm -rf "$work"
}
trap clean_up EXIT

fail() {
  echo "FAILED: $*"
  [[ ! -e $work/log ]] || tail -n 40 "$work/log"
  exit 1
}

# Waits up to a minute for a command to succeed.
await() {
  local deadline=$((SECONDS + 60))
  until "$@"; do
    ((SECONDS < deadline)) || fail "waited in vain for: $*"
    sleep 0.02
  done
}

logged() { grep -qE "$1" "$work/log"; }
expect_logged() { logged "$1" || fail "the output lacks '$1'"; }
is_gone() { [[ $(ps -o stat= -p "$1") != [^Z]* ]]; }

# start TRAINERS SERVICES COMMAND...: runs a job in the background.
start() {
  local service=()
  (($2 == 0)) || service=(: -n "$2" "$bin/muonshard" serve)
  ranks=()
  : >"$work/log"
  "$mpirun" -n "$1" "${@:3}" "${service[@]}" >>"$work/log" 2>&1 </dev/null &
  launcher=$!
}

# Waits for a line of output, and then sets `ranks` to the process ids, in the order of the ranks.
await_ranks() {
  local pid
  await logged "$1"
  for pid in $(pgrep -P "$launcher"); do
    ranks[$(tr '\0' '\n' <"/proc/$pid/environ" | sed -n 's/^PMIX_RANK=//p')]=$pid
  done
}

# finish ok|error: the job must end that way, and leave no process.
finish() {
  local outcome=ok pid
  await is_gone "$launcher"
  wait "$launcher" || outcome=error
  launcher=""
  for pid in "${ranks[@]}"; do await is_gone "$pid"; done
  [[ $outcome == "$1" ]] || fail "the job's outcome is $outcome"
}

# Every save is intact, and the newest is right and no older than the last that the job reported.
check_saves() {
  local reported found
  reported=$(sed -n 's/^saved //p' "$work/log" | tail -n 1)
  "$bin/muonshard" checkpoint verify "$saves" >/dev/null || fail "a save is damaged"
  found=$("$bin/toy-trainer" check "$saves") || fail "the newest save does not load"
  ((found >= reported)) || fail "step $reported was saved, but the newest save has step $found"
}
