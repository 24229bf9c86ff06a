"""Checking builds against the reference: tolerances, ties and check vectors."""
