"""Quantizing weights without their model, and running unedited code on them."""
