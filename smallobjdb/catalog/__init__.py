"""The catalogue of mined and watched objects: their records, instances, totals and users' decisions."""
