"""Ad clicks: rules, bans, counts, top ads, the trend and bills. `verdict.py` says which are invalid."""
