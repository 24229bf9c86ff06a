"""Products in register tiles: their sizes, and the one driver for every micro-kernel."""
