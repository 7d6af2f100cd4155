"""`jaxinfer plan`: what a model needs on hardware that is not here."""
