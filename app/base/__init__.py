"""Building blocks that know nothing of the domain, the database or HTTP."""
