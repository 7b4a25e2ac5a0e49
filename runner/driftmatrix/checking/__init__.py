"""One cell: run live, judge it, explain it, and write that down."""
