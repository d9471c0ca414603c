"""What the `tilelang` modules offer beyond Tilewright's own interface. `compat.names` says where each name appears."""
