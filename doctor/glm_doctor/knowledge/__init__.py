"""Tables of what we know about the libraries and their releases."""
