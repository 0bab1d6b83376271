"""The commands of the click job."""
