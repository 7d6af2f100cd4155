"""The machine, its devices, the other hosts, and every use of a private API."""
