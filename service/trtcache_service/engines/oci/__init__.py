"""OCI archives: a tar of an OCI image layout, which carries engines and an alias to another site."""
