"""Socket traffic: captures and gateway recordings, as windows of size, entropy and direction."""
