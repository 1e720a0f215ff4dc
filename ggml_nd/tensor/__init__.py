"""The lazy N-d tensor."""
