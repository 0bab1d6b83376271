"""Tables, their rows and the stores that hold them."""
