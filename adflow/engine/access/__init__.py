"""Who may ask, who changed what, and forgetting a user."""
