"""Schedules as data, and the symbolic loop nests that they act on. Nothing here compiles anything."""
