"""The Python client of a trtcache server. Import it with `from trtcache import Client`."""
