"""Judging policies, and showing the results."""
