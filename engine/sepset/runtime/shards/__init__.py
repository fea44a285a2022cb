"""Map and reduce over values that are in this process, on an executor, or in the partitions of a Dask collection."""
