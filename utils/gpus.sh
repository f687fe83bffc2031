# shellcheck shell=bash disable=SC2034,SC2154
# Determines how many GPUs the jobs of stages 5 to 7 request. The launcher adds CPUs and memory in proportion.
# The script that sources this file defines experiment_directory, cmd and launcher, and reads gpu_options.

# get_gpu_option LAUNCHER_COMMAND: prints the value of its last --gpu, if it has one.
get_gpu_option() {
  local pattern='.* --gpu[ =]+([^ ]+)'
  if [[ $1 =~ $pattern ]]; then
    echo "${BASH_REMATCH[1]}"
  fi
}

# Sets node_count, ranks_per_node and device (auto, cpu or cuda) from the experiment's config.
read_training_resources() {
  local resources
  resources=$(khumbu recipe resources "$experiment_directory")
  read -r node_count ranks_per_node device <<<"$resources"
}

# Sets gpu_options for training. With several ranks per node, it requests one GPU per rank, overriding --gpu in cmd.
set_training_gpu_options() {
  read_training_resources
  gpu_options=()
  if [[ $device != cpu ]] && ((ranks_per_node > 1)); then
    gpu_options=(--gpu "$ranks_per_node")
  elif [[ $device == cuda && -z $(get_gpu_option "$cmd") ]]; then
    gpu_options=(--gpu 1)
  fi
}

# set_inference_gpu_options TRAINING_COMMAND: sets gpu_options to one GPU if training requests any.
# It remains empty if the launcher is run.py, or if cmd already has --gpu.
set_inference_gpu_options() {
  local training_gpu_option
  gpu_options=()
  [[ ${launcher##*/} != run.py && -z $(get_gpu_option "$cmd") ]] || return 0
  read_training_resources
  training_gpu_option=$(get_gpu_option "$1")
  if [[ $device == cuda ]] || [[ $device == auto && ($ranks_per_node -gt 1 || ${training_gpu_option:-0} != 0) ]]; then
    gpu_options=(--gpu 1)
  fi
}
