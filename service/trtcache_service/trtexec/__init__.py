"""Translating a trtexec command line into build options."""
