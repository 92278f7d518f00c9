"""Compares result rows with their targets, as Markdown and as a chart."""
