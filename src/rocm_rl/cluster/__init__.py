"""Ray: the private cluster, the actors, and the run that ties them to the loop."""
