"""Bills: the ads file, each ad's terms on each day, and the amounts that follow from its clicks."""
