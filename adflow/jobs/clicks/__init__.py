"""Ad clicks: the blacklist, counts, top ads and the trend. The rule that bans a user is in `verdict`."""
