"""`redkiln checkup`: test and time every runtime, and write a report."""
