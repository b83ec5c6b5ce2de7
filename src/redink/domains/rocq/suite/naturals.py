"""Arithmetic on natural numbers, mostly with a step that `lia` cannot take by itself."""

from redink.domains.rocq.suite.kinds import Draw, Exercise, Kind, argument, linear


def _linear(draw: Draw) -> Exercise:
    j, k = draw.number(), draw.number()
    statement, names = draw.pick(
        (
            (f"forall n, {j} * (n + {k}) = {j} * n + {j * k}", "n"),
            (f"forall n m, n + {j} <= m -> n < m + {k}", "n m"),
            (f"forall n, {j} <= n -> n + {k} - {j} = n - {j} + {k}", "n"),
        )
    )
    return Exercise(statement, f"intros {names}. lia.")


def _known_function(draw: Draw) -> Exercise:
    slope, k, j = draw.number(1, 3), draw.number(1), draw.number(1, 5)
    term, value = draw.pick(
        (
            ("f (f n)", ((slope * slope, "n"), (slope * k + k, ""))),
            (f"f (n + {j})", ((slope, "n"), (slope * j + k, ""))),
            (f"f n + f {j}", ((slope, "n"), (slope * j + 2 * k, ""))),
        )
    )
    statement = f"forall f n, (forall x, f x = {linear((slope, 'x'), (k, ''))}) -> {term} = {linear(*value)}"
    return Exercise(statement, "intros f n H. rewrite !H. lia.")


def _above(draw: Draw) -> Exercise:
    term, k = linear((draw.number(1, 5), "n"), (draw.number(1), "")), draw.number(1, 4)
    claim, witness = draw.pick(
        (
            (f"{term} < m", f"{term} + 1"),
            (f"{term} <= m /\\ n < m", term),
            (f"m - {k} = {term}", f"{term} + {k}"),
        )
    )
    return Exercise(f"forall n, exists m, {claim}", f"intros n. exists ({witness}). lia.")


def _bounded_function(draw: Draw) -> Exercise:
    k, j = draw.number(1), draw.number(1)
    claim, places = draw.pick(
        (
            (f"f (n + {j}) <= n + {j + k}", [f"n + {j}"]),
            (f"f n + f {j} <= n + {j + 2 * k}", ["n", str(j)]),
            (f"f (f n) < n + {2 * k + j}", ["n", "f n"]),
        )
    )
    uses = " ".join(f"pose proof (H {argument(place)})." for place in places)
    return Exercise(f"forall f n, (forall x, f x <= x + {k}) -> {claim}", f"intros f n H. {uses} lia.")


def _comparison(draw: Draw) -> Exercise:
    k, j = draw.number(), draw.number(1)
    sign, lemma = draw.pick((("<?", "ltb"), ("<=?", "leb"), ("=?", "eqb")))
    claim = draw.pick(
        (f"(if n {sign} {k} then n else {j}) <= {max(k, j)}", f"n <= (if n {sign} {k} then {k} else n + {j})")
    )
    return Exercise(f"forall n, {claim}", f"intros n. destruct (Nat.{lemma}_spec n {k}); lia.")


def _solution(draw: Draw) -> Exercise:
    slope, k, n = draw.number(2, 5), draw.number(1), draw.number(1, 6)
    return Exercise(f"exists n, {slope} * n + {k} = {slope * n + k}", f"exists {n}. lia.")


def _multiple(draw: Draw) -> Exercise:
    divisor, slope, k = draw.number(2, 5), draw.number(1, 4), draw.number(1, 6)
    statement = f"forall n, exists m, {divisor * slope} * n + {divisor * k} = {divisor} * m"
    return Exercise(statement, f"intros n. exists ({linear((slope, 'n'), (k, ''))}). lia.")


def _remainder(draw: Draw) -> Exercise:
    divisor, slope, k = draw.number(2, 4), draw.number(1, 4), draw.number(1, 6)
    rest = draw.number(0, divisor - 1)
    carried, left = divmod(slope * rest + k, divisor)
    given, wanted = linear((divisor, "k"), (rest, "")), linear((divisor, "m"), (left, ""))
    statement = f"forall n, (exists k, n = {given}) -> exists m, {linear((slope, 'n'), (k, ''))} = {wanted}"
    return Exercise(
        statement, f"intros n [k H]. exists {argument(linear((slope, 'k'), (carried, '')))}. lia."
    )


KINDS = {
    "linear": Kind(_linear, 1, 60, "This is linear arithmetic."),
    "known_function": Kind(_known_function, 1, 70, "Replace each call by what it equals."),
    "above": Kind(_above, 1, 70, "Build the witness from the given term."),
    "bounded_function": Kind(_bounded_function, 2, 70, "State the bound for each argument."),
    "comparison": Kind(_comparison, 2, 70, "Split on the comparison."),
    "solution": Kind(_solution, 3, 40, "Solve the equation for the witness."),
    "multiple": Kind(_multiple, 3, 40, "Divide each term to get the witness."),
    "remainder": Kind(_remainder, 3, 50, "Substitute the given form and divide."),
}
