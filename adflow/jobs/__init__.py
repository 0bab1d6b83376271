"""The four jobs. Each package's `job` module declares its stages; the rest are pure rules and answers."""
