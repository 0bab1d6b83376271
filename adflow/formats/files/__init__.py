"""Files as people and programs save them, to chunks of rows.

`opening` unpacks a path into plain files, `tables` cuts each into records by its format, and `reader` finds
their columns and parses them.
"""

from adflow.formats.files.lists import read_ban_list
from adflow.formats.files.opening import name_of
from adflow.formats.files.reader import FileChunk, read_areas, read_file, read_text

__all__ = ["FileChunk", "name_of", "read_areas", "read_ban_list", "read_file", "read_text"]
