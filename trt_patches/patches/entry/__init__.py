"""What users call, and the options that they pass."""
