"""Running jobs on this machine, each in a worker process."""
