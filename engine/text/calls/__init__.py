"""Tool calls. Each syntax knows how to read a call from a reply, and the grammar that forces one."""
