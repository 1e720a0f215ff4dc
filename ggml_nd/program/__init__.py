"""A graph of values, run on a device, printed or saved."""
