"""Starting build processes, and their environment, memory and log."""
