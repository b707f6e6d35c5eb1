"""The checks of `trtcache doctor`."""
