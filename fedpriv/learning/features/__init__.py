"""The fixed map from one raw example to the model's input: frozen features, or preprocessing."""
