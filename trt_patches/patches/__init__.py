"""A file or a package for each patch, named as the patch is. No patch imports another."""
