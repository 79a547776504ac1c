"""Finished runs: statistics, tables and pictures."""
