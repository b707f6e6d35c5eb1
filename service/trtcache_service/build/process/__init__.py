"""Starting build processes, and controlling their environment and memory."""
