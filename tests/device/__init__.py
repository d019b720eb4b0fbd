"""An emulated CUDA device that executes the PTX inside a built engine. See docs/testing.md."""
