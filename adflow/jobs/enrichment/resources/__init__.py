"""Watches the folder of resource files, and sends new ones to the enrichment job."""
