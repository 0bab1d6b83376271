"""Three workers and three brokers, each on a host of its own, with cuts between them."""
