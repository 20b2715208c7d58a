"""From StableHLO to linalg: upstream's pass, with what it lacks or gets wrong. This runs in the importer's process."""
