"""Calendar days: which day a time falls in, and how a day closes."""
