"""Records merged into rows, and the formats that show them."""
