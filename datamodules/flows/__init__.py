"""Flow tables, from files to splits."""
