"""From a float graph and its fitted layers to the program that runs."""
