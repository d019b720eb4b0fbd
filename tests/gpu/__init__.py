"""The check on a real GPU. See docs/testing.md."""
