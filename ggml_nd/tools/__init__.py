"""What each command does, and the oracles that they share."""
