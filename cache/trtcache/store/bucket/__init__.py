"""The S3 tier. The bucket holds everything, and the cache directory holds copies of what this node has used."""
