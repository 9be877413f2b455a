"""A compiled graph as plain data, and its Relax form."""
