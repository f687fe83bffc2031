"""The jobs that the stages of run.sh execute."""
