"""Ways into the lazy tensor: Python source that is read, and models that torch.export has traced."""
