"""Records the imports of a running rank, so that a standby rank can preload them."""
