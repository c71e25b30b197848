"""One module an operator. Each `install(edits)` registers its converters."""
