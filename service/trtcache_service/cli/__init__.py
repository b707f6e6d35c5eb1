"""The command line. A command parses its flags, calls an operation and prints the result."""
