"""Agreement between ranks, deadlines, and naming the rank at fault."""
