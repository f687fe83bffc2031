# shellcheck shell=bash
# Forwards SIGINT and SIGTERM to a child process, so that the child never outlives the script.

has_child=false
child_pid=''
signal_exit_code=0

terminate_child() {
  [[ -z $child_pid ]] || kill "$child_pid" 2>/dev/null || true
}

# handle_signal EXIT_CODE: the handler of SIGINT and SIGTERM. Only the first signal is forwarded to the child.
# It must not change a trap. A signal to the process group arrives twice, directly and forwarded by the parent, and
# bash reports "bad value in trap_list" if the trap of a pending signal has been removed.
handle_signal() {
  ((signal_exit_code == 0)) || return 0
  signal_exit_code=$1
  $has_child || exit "$signal_exit_code"
  terminate_child
}

# run_with_signal_forwarding COMMAND...: runs COMMAND and returns its exit code.
# On SIGINT or SIGTERM, it sends SIGTERM to COMMAND, waits for it, and exits the script.
run_with_signal_forwarding() {
  local exit_code=0
  trap 'handle_signal 130' INT
  trap 'handle_signal 143' TERM
  has_child=true
  "$@" <&0 &
  child_pid=$!
  ((signal_exit_code == 0)) || terminate_child # The signal arrived before child_pid was set.
  wait "$child_pid" || exit_code=$?
  # Each signal interrupts wait, while the child may still be saving a checkpoint.
  while ((signal_exit_code)) && kill -0 "$child_pid" 2>/dev/null; do
    wait "$child_pid" || true
  done
  child_pid=''
  has_child=false
  ((signal_exit_code == 0)) || exit "$signal_exit_code"
  return "$exit_code"
}
