"""The commands, in a module for each group. `_PANELS` in `cli/app.py` lists them."""
