"""Measured episodes as data for offline reinforcement learning."""
