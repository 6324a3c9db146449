"""The stages that an update passes through, and what they hand to each other."""
