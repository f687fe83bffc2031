# shellcheck shell=bash disable=SC2154  # The option variables are defined in run.sh.
# The functions with which run.sh initializes a run, runs its stages and finalizes it.

# resolve_launcher_path LAUNCHER_COMMAND: prints the command with a relative launcher path made absolute, so that it
# remains valid after a change of directory. The path may be relative to the current, recipe or root directory.
resolve_launcher_path() {
  local launcher_path=${1%% *}
  local base_directory
  for base_directory in "$PWD" "$recipe_dir" "$root"; do
    if [[ $launcher_path == [!/]*/* && -x $base_directory/$launcher_path ]]; then
      local launcher_directory=${launcher_path%/*}
      printf '%s/%s\n' "$(cd "$base_directory/$launcher_directory" && pwd)" "${1#"$launcher_directory"/}"
      return
    fi
  done
  printf '%s\n' "$1"
}

# Sets config to the path of the config file. A name that is not an existing path is looked up in the recipe directory.
resolve_config_path() {
  local candidate_path
  config=${config:-${KHUMBU_CONFIG:-recipe}}
  for candidate_path in "$config" "$recipe_dir/"{"$config","conf/$config","conf/$config.yaml"}; do
    if [[ -f $candidate_path ]]; then
      config=$candidate_path
      break
    fi
  done
}

# Validates the config, locks the work directory and changes to it.
# Sets experiment_directory, first_stale_stage, and job_list_path, which collects the jobs for --submit and --dry-run.
initialize_run() {
  # shellcheck source=cmd.sh
  . "$recipe_dir/cmd.sh"
  train_cmd=$(resolve_launcher_path "${cmd:-$train_cmd}")
  cuda_cmd=$(resolve_launcher_path "${cmd:-$cuda_cmd}")
  decode_cmd=$(resolve_launcher_path "${cmd:-$decode_cmd}")

  resolve_config_path
  local setting start_output
  local set_options=()
  for setting in ${set[@]+"${set[@]}"} ${name:+"name=$name"} ${corpus_dir:+"corpus.dir=$corpus_dir"}; do
    set_options+=(--set "$setting")
  done
  # A recipe's run.sh calls the root run.sh with --recipe-dir. Restore the user's command line, which the results show.
  if [[ ${command_line[1]:-} == --recipe-dir ]]; then
    command_line=("${command_line[2]#"$root"/}/run.sh" "${command_line[@]:3}")
  fi

  work_dir=${work_dir:-$recipe_dir}
  mkdir -p "$work_dir/.khumbu"
  exec 9>>"$work_dir/.khumbu/lock"
  start_output=$(khumbu recipe start --recipe-dir "$recipe_dir" --work-dir "$work_dir" --config "$config" --lock-fd 9 \
    --stage "$stage" --stop-stage "$stop_stage" ${set_options[@]+"${set_options[@]}"} -- "${command_line[@]}")
  # Jobs receive only this relative path, so that no launcher can misinterpret special characters in the user's paths.
  experiment_directory=exp/${start_output% *}
  first_stale_stage=${start_output#* }
  export KHUMBU_RECIPE_DIR
  KHUMBU_RECIPE_DIR=$(cd "$recipe_dir" && pwd)
  cd "$work_dir" || exit
  # Kaldi's slurm.pl and queue.pl export only PATH to a job, which then sources ./path.sh.
  if [[ ${KHUMBU_PYTHON:-} && ! -e path.sh && $train_cmd$cuda_cmd$decode_cmd == *.pl* ]]; then
    printf 'export KHUMBU_PYTHON=%q\n' "$KHUMBU_PYTHON" >path.sh
  fi
  job_list_path=$experiment_directory/.khumbu/listing
  : >"$job_list_path"
}

# run_stage STAGE_INDEX SCRIPT [OPTION]...: runs steps/SCRIPT if the stage is in the requested range and is stale.
# For --submit and --dry-run, appends its jobs to job_list_path instead. Stage 0 is never submitted.
run_stage() {
  local stage_index=$1
  local step_command=("$root/steps/$2" "${@:3}" "$experiment_directory")
  if ((stage_index < first_stale_stage || stage_index > stop_stage)) || { $dry_run && ((stage_index == 0)); }; then
    return
  elif $dry_run || { $submit && ((stage_index > 0)); }; then
    KHUMBU_LISTING=$stage_index "${step_command[@]}" >>"$job_list_path"
  else
    local exit_code=0
    run_with_signal_forwarding khumbu recipe run "$experiment_directory" "$stage_index" "${step_command[@]}" ||
      exit_code=$?
    if ((exit_code != 0 && stage_index >= 9)); then
      finalize_run # The model and its scores are valid even if the export has failed.
    fi
    return "$exit_code"
  fi
}

# Submits the listed jobs, or prints them for --dry-run. If no jobs are listed, prints the results.
finalize_run() {
  if $dry_run; then
    khumbu recipe submit --dry-run "$experiment_directory" <"$job_list_path"
  elif [[ -s $job_list_path ]]; then
    khumbu recipe submit "$experiment_directory" <"$job_list_path"
  elif ((stop_stage >= 8)); then
    khumbu recipe results "$experiment_directory"
  fi
}
