# shellcheck shell=bash
# Parses command-line options into shell variables. Source it after assigning each option variable its default.
# As in Kaldi, `--stop-stage 3` sets stop_stage, and the positional arguments remain in "$@". Differences from Kaldi:
#   - A value is never evaluated.
#   - --name=value is also accepted.
#   - If the variable is an array, each occurrence of the option appends to it.
#   - If the variable is true or false, the value may be omitted, which means true.

# exit_with_error MESSAGE: prints MESSAGE to stderr and exits with code 2.
exit_with_error() {
  echo "Error: $*" >&2
  exit 2
}

while (($#)); do
  case $1 in
    -h | --help)
      echo "${help_message:-Usage: $0}"
      exit 0
      ;;
    --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" ;;
    --)
      shift
      break
      ;;
    -*)
      _variable_name=${1#--}
      _variable_name=${_variable_name//-/_}
      # Only a declared variable with a lowercase name is an option.
      if [[ ! $_variable_name =~ ^[a-z][a-z0-9_]*$ || $_variable_name =~ ^(root|help_message|command_line)$ ]] ||
        ! _declaration=$(declare -p "$_variable_name" 2>/dev/null); then
        exit_with_error "Unknown option $1. See $(basename "$0") --help."
      fi
      if [[ ${!_variable_name:-} =~ ^(true|false)$ && ! ${2:-} =~ ^(true|false)$ ]]; then
        set -- "$1" true "${@:2}"
      fi
      (($# > 1)) || exit_with_error "$1 requires a value."
      if [[ $_declaration == "declare -a"* ]]; then
        eval "$_variable_name+=(\"\$2\")" # Only the validated name is evaluated, not the value.
      else
        printf -v "$_variable_name" %s "$2"
      fi
      shift 2
      ;;
    *) break ;;
  esac
done
unset _variable_name _declaration
