#!/usr/bin/env python3
"""Runs jobs on Grid Engine, as Kaldi's queue.pl does. See sge.py --help."""

from launchers import run_launcher

run_launcher("sge.py")
