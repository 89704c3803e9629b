"""The forms that the stages share: algebra, symbolic graph and tile program."""
