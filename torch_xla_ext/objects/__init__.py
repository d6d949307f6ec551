"""Python objects as uint8 frames. Knows no process group, and keeps no state."""
