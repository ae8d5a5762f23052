"""What the two plain-Triton scans share: tiles, their products and their buffers."""
