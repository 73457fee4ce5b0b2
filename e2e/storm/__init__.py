"""The spot storm."""
