"""Each day's top search keywords, by exact distinct users."""
