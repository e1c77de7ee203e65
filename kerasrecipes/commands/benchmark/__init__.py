"""Runs and compares the cells of a suite."""
