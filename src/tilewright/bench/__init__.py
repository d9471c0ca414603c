"""`tilewright bench`: the operators against the fastest library on this machine."""
