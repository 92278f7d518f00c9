"""Runs and times solvers, each in a fresh process."""
