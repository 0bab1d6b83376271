"""The rules that judge each click. `kinds.py` says what each kind marks."""
