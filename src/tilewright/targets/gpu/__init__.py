"""The lowering that all GPUs share. A vendor supplies an `Architecture` and its `Instructions`."""
