"""The routes, one module for each group in the OpenAPI page."""
