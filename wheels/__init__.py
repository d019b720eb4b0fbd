"""How flexspec is built: the variant, the toolchain, the engine and the build backend."""
