"""The tile IR: immutable, typed nodes that know nothing of targets, and the analyses over them."""
