"""The recount for `adflow verify`. It shares no code with the kinds of rules, or with the agents."""
