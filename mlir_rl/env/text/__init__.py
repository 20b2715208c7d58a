"""`MlirRL-Text-v1`, for language models."""
