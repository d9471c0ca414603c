"""AMD's GPUs: what `gpu/` needs to make AMDGCN for CDNA 3 and 4."""
