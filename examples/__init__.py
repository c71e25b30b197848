"""Recipes to copy into a service. docs/generating.md explains them."""
