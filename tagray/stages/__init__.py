"""The cached stages that methods build their inputs from."""
