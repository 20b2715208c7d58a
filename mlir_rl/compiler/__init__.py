"""From a scheduled program to native code."""
