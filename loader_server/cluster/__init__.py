"""`--ray`: the same server on each chosen node of a Ray cluster, and one address that lists them."""
