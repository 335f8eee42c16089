"""Ways to run the instructions that this CPU lacks."""
