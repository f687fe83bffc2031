# shellcheck shell=bash
# The job launcher: run.py for the local machine, slurm.py for Slurm, or sge.py for Grid Engine. It accepts options:
# "slurm.py --mem 8G --time 4:00:00". Each job type can have its own launcher. For a GPU, add --gpu 1 to cuda_cmd.
launcher="run.py"

export train_cmd="$launcher"  # data preparation, features and language models
export cuda_cmd="$launcher"   # training and averaging
export decode_cmd="$launcher" # tuning and decoding
