"""Reading a pretrained model's files: its config, and then its weights."""
