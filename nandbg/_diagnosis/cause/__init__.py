"""From the origin, or from a loss, back to what the user must change."""
