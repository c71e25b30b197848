"""Graph passes, and the hooks that put them into the stock pipeline."""
