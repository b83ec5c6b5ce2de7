"""Loading a policy and scoring tokens with it."""
