"""The harness, and the evaluator that stands in for a GPU."""
