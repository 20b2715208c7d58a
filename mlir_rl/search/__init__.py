"""Looking for fast schedules, by the same decisions as the environment offers."""
