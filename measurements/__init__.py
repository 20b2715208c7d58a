"""Measured schedules for each CPU, and the commands that collect them and fit the cost model to them."""
