"""ShardedDeviceLoader: splits a data set over the ranks, and puts the results back in order."""
