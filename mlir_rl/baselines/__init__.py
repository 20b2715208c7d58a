"""Other systems, to time beside ours."""
