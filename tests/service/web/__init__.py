"""A package, so that the browser stops after these tests: Playwright keeps an event loop running in the thread."""
