"""Weights of 2 to 16 bits, which stay so in the weights file and in memory."""
