"""The commands. With the sweeper, the only code that knows Hydra."""
