"""Time in video: appearances, and which sightings are independent."""
