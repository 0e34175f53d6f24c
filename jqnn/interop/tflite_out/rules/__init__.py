"""How each of the graph's ops is written with LiteRT's operators."""
