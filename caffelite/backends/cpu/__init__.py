"""The back end for x86 and Arm processors."""
