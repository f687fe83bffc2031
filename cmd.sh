# shellcheck shell=bash
# Where jobs run: run.py on this machine, slurm.py on Slurm, or sge.py on Grid Engine. Options may follow, such as
# "slurm.py --mem 8G --time 4:00:00". Each kind of job can have its own; for a GPU, add --gpu 1 to cuda_cmd.
launcher="run.py"

export train_cmd="$launcher"  # data, features and language models
export cuda_cmd="$launcher"   # training
export decode_cmd="$launcher" # tuning and decoding
