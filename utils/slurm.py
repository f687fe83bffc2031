#!/usr/bin/env python3
"""Runs jobs on Slurm, as Kaldi's slurm.pl does. See slurm.py --help."""

from launchers import run_launcher

run_launcher("slurm.py")
