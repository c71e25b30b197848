"""What users pass to the entry points: old options, safe defaults and TorchScript modules."""
