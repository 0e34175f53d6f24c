"""`QModel`, and all that can be asked of one."""
