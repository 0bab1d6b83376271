"""How large a rules file may be. docs/guide/fraud-rules.md states the same figures."""

MIB = 1 << 20

MAX_FILE_BYTES = MIB
MAX_RULES = 50
MAX_TESTS_IN_RULE = 20
MAX_FIELDS_IN_KEY = 8

# These two are for all of a file's lists together.
MAX_LIST_BYTES = 32 * MIB
MAX_LIST_ITEMS = 1_000_000

MAX_PATTERN_CHARACTERS = 4000
# For all of a file's patterns together. A plain character takes one instruction.
MAX_PATTERN_INSTRUCTIONS = 5000

# JSON writes a quote or a line end as two bytes.
MAX_REQUEST_BYTES = 2 * (MAX_FILE_BYTES + MAX_LIST_BYTES)
