"""`check --deep`: import each library and run a kernel, in child processes."""
