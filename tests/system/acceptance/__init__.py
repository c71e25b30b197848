"""Programs as users write them. `tests/run.py` runs them in parallel, and pytest a sample."""
