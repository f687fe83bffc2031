#!/usr/bin/env python3
"""Runs jobs on the local machine, as Kaldi's run.pl does. See run.py --help."""

from launchers import run_launcher

run_launcher("run.py")
