"""How any engine is fed, watched and timed."""
