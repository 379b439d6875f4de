"""What unchanged programs import in place of the Ascend toolkit."""
