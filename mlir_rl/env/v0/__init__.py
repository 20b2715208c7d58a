"""What only the v0 ids need. Their spaces, observations and masks never change."""
