"""Collecting activation statistics, and computing scales from them."""
