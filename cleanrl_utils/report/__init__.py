"""Turn run folders into tables and figures: `python -m cleanrl_utils.report DIR... --out DIR`."""
