"""Getting a machine ready: installing GPU runtimes, and the doctor."""
