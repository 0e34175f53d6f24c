"""Recipes, and the complete settings that they give each layer."""
