"""Job launchers for the local machine, Slurm and Grid Engine, and the records that track jobs and stages."""
