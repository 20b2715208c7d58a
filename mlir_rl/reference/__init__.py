"""The right answer of a program, from an interpreter on NumPy that shares no code with the compiler."""
