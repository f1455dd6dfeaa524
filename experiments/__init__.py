"""Run folders and the commands that fill them."""
