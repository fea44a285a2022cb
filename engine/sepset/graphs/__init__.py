"""Graph queries about independence, by the chain graph rules, which include d-separation and undirected separation."""
