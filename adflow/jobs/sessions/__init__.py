"""Session statistics: summaries of users' sessions, and the tasks that run over them."""
