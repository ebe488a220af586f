"""Discovering the objects that recur: priors, the sampler, and the grouping of what probes find."""
