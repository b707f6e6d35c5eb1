"""Building the engines that a file lists, and recording them in a lock file."""
