"""Translating a trtexec command line into build options, and carrying it out."""
