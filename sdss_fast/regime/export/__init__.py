"""Export a rule to SQL or ONNX. A record that `predict` would reject gets no treatment."""
