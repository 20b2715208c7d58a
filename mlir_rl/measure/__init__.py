"""Checked timings of schedules, taken in worker processes and kept in a cache."""
