"""The click job's routes, and the shape of each answer.

They lie apart from their queries, so that a command neither builds the shapes nor imports the web server.
"""

from adflow.jobs.clicks.api.routes import bans, bills, counts, days, rules, suspects

ROUTES = [route for subject in (days, counts, bills, bans, rules, suspects) for route in subject.ROUTES]
