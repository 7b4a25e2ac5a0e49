"""Pure functions of traces: metrics, floor and bounds."""
