"""`optimize`: from a program and a budget to a checked kernel."""
