"""Predicting how long a loop tree takes on a target, without compiling it."""
