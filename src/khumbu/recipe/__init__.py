"""The stages of run.sh: their definitions, their jobs and the checks that decide which of them are stale."""
