"""Your own environment: redink play examples/guessing_env.py:Guess, or env=... in a recipe."""

import random

from redink import Environment, Step


class Guess(Environment):
    def reset(self, seed=None, task=None):
        self.secret, self.left = random.Random(seed).randint(1, 9), 4
        self.low, self.high = 1, 9
        return "I am thinking of a digit from 1 to 9. You have 4 guesses."

    def parse(self, text):
        if not text.strip().isdecimal():
            raise ValueError("Answer with one digit.")  # the model reads this, and tries again
        return int(text)

    def step(self, action):
        self.left -= 1
        if action == self.secret:
            return Step(observation="Right.", reward=1.0, done=True, passed=True)
        if action < self.secret:
            self.low, hint = max(self.low, action + 1), "Higher."
        else:
            self.high, hint = min(self.high, action - 1), "Lower."
        return Step(observation=hint, done=self.left == 0, passed=False)

    def demonstrate(self):  # only for algorithm=sft
        return str((self.low + self.high) // 2)
