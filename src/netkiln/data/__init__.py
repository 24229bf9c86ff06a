"""Users' input files: arrays, tables, pictures and labelled sets."""
