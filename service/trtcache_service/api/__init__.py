"""The HTTP API. Only this package knows routes, headers and status codes."""
