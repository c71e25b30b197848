"""Finding the nodes at which an engine goes wrong, and compiling around them."""
