"""`redkiln checkup`: test and time every runtime on this PC, for a bug report."""
