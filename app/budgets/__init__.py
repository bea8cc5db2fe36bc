"""Hard limits on evaluations, model requests and cost, which all processes share."""
