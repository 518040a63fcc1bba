"""VDN and QMIX."""
