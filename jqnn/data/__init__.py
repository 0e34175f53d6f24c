"""Reading arrays, pictures and text from files."""
