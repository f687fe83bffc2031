# shellcheck shell=bash
# Common setup of the scripts in steps/, which source it after assigning their option defaults.
# Parses the options, sets experiment_directory and launcher, and defines the functions that run jobs.

# The comment on the second line of a step script is the summary in its help message.
help_message="$(sed -n '2s/^# //p' "$0")

${help_message:-}
Call it from the work directory. run.sh --stage N --stop-stage N does so, and then commits the stage's output.

Example: steps/$(basename "$0") exp/default"
# shellcheck source=utils/parse_options.sh
. "$(dirname "${BASH_SOURCE[0]}")/parse_options.sh"
# shellcheck source=utils/signals.sh
. "$(dirname "${BASH_SOURCE[0]}")/signals.sh"
(($# == 1)) || exit_with_error "$help_message"
# shellcheck disable=SC2034
experiment_directory=$1

# The options in $cmd start at the first word that begins with a dash, so the launcher's path may contain spaces.
launcher=${cmd:-}
launcher_options=()
if [[ $launcher == *" -"* ]]; then
  read -ra launcher_options <<<"-${launcher#* -}"
  launcher=${launcher%% -*}
fi

# launch_jobs [OPTION]... [JOB=1:N] LOG COMMAND...: runs jobs through the launcher in $cmd.
# For --submit and --dry-run, KHUMBU_LISTING is set to the stage index. The jobs are then only printed, as
# NUL-terminated fields: the count of the following fields, the stage index, the launcher and its arguments.
launch_jobs() {
  command -v "$launcher" >/dev/null || exit_with_error "No such launcher: $launcher. Correct cmd.sh or --cmd."
  set -- "$launcher" ${launcher_options[@]+"${launcher_options[@]}"} "$@"
  if [[ ${KHUMBU_LISTING:-} ]]; then
    printf '%s\0' $(($# + 1)) "$KHUMBU_LISTING" "$@"
  else
    run_with_signal_forwarding "$@"
  fi
}

# run_in_foreground LOG COMMAND...: runs COMMAND on the local machine, with its output on the terminal.
# For --submit and --dry-run, it is listed as a job that writes to LOG instead.
run_in_foreground() {
  if [[ ${KHUMBU_LISTING:-} ]]; then
    launch_jobs "$@"
  else
    run_with_signal_forwarding "${@:2}"
  fi
}
