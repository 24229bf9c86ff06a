"""netkiln behind other libraries' interfaces: ONNX Runtime's session, and `torch.compile`."""
