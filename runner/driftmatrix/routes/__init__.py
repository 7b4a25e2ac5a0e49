"""Ways to serve a request. Routes know nothing of verdicts."""
