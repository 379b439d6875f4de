"""Pictures of a kernel call: its tiles, its buffers, its traffic and its source."""
