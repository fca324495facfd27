"""One module for each file format. `reading` chooses among them."""
