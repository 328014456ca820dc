"""From a source tree to binaries, and from binaries to a bundle."""
