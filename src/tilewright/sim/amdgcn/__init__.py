"""The AMDGCN simulator, for gfx942 and gfx950."""
