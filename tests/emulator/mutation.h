// For mutation.py: the waits that a kernel skips.
bool deleted[1024];
