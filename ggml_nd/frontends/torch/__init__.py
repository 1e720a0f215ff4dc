"""Turns a PyTorch module into a program, by way of torch.export. Only this folder and `tools/port` import torch."""
