"""What this library keeps in a saved program's file. Reading the record needs no PyTorch."""
