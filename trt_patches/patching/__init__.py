"""What a patch is, and how patches are listed, ordered, installed and undone."""
