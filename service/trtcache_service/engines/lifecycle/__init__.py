"""What happens to an engine after its build: comparing, promoting and rebuilding it."""
