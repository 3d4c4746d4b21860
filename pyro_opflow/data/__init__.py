"""From the containers that users hold to `Observations`. Labels are matched here alone."""
