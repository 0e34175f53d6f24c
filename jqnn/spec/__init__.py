"""How each operand of a product is rounded, and the recipes that say so."""
