"""A PyTorch module as a program, by way of torch.export. Nothing else in the package imports torch."""
