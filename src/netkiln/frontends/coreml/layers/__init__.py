"""NeuralNetwork layers, by their field names in Apple's `NeuralNetwork.proto`."""

from netkiln.frontends.coreml.layers import arithmetic, movement, recurrent, tensors, weighted

__all__ = ["arithmetic", "movement", "recurrent", "tensors", "weighted"]
