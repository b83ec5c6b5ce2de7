"""A credit rule of your own: redink train quickstart credit.use=examples/credit_rule.py:stop_at_blame"""


def stop_at_blame(advantages, marked):
    """What follows the last blamed token had no say in the failure, so it is left alone."""
    blamed = (marked < 0).nonzero()
    if len(blamed):
        advantages[int(blamed[-1]) + 1 :] = 0
    return advantages
