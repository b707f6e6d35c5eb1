"""The format of attestations, and checking them. The light install has this package, and nothing here can sign."""
