"""The process that alone writes a store's traces. Nothing in this package is public."""
