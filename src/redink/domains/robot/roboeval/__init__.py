"""RoboEval, from the user's checkout of ut-amrl/codebotler. Its licence bars training on it.

The checkout's worlds, robot and checks run in the sandbox's host, and the program in a guest. Nothing of it
is imported into redink's own process.
"""
