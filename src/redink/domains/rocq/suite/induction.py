"""Facts that need induction on a number or a list."""

from redink.domains.rocq.suite.kinds import Draw, Exercise, Kind, linear


def _recursion(base: object, step: str, parameters: str = "n") -> str:
    return f"Fixpoint f {parameters} := match n with 0 => {base} | S k => {step} end."


def _closed_form(draw: Draw) -> Exercise:
    base, step = draw.number(0), draw.number()
    value = linear((step, "n"), (base, ""))
    claim = draw.pick((f"f n = {value}", f"{value} <= f n"))
    return Exercise(f"forall n, {claim}", "induction n; simpl; lia.", _recursion(base, f"f k + {step}"))


def _mapped_sum(draw: Draw) -> Exercise:
    slope, k = draw.number(1), draw.number(0)
    value = linear((slope, "list_sum l"), (k, "length l"))
    statement = f"forall l, list_sum (map (fun x => {linear((slope, 'x'), (k, ''))}) l) = {value}"
    return Exercise(statement, "induction l; simpl in *; lia.")


def _recurrence(draw: Draw) -> Exercise:
    base, step = draw.number(0), draw.number()
    rule = f"f 0 = {base} -> (forall n, f (S n) = f n + {step})"
    return Exercise(
        f"forall f, {rule} -> forall n, f n = {linear((step, 'n'), (base, ''))}",
        "intros f H0 H. induction n. lia. rewrite H. lia.",
    )


def _filter(draw: Draw) -> Exercise:
    test = f"{draw.pick(('<?', '<=?', '=?'))} {draw.number(1, 12)}"
    size = draw.pick(("length", "list_sum"))
    return Exercise(
        f"forall l, {size} (filter (fun x => x {test}) l) <= {size} l",
        f"induction l; simpl. lia. destruct (a {test}); simpl; lia.",
    )


def _two_maps(draw: Draw) -> Exercise:
    j, k = draw.number(1), draw.number(1)
    return Exercise(
        f"forall l, map (fun x => x + {j}) (map (fun x => x + {k}) l) = map (fun x => x + {j + k}) l",
        "induction l; simpl. reflexivity. rewrite IHl. f_equal. lia.",
    )


def _accumulator(draw: Draw) -> Exercise:
    step, last = draw.number(), draw.number(0)
    return Exercise(
        f"forall n a, f n a = {linear((1, 'a'), (step, 'n'), (last, ''))}",
        "induction n; intros a; simpl. lia. rewrite IHn. lia.",
        _recursion(linear((1, "a"), (last, "")), f"f k (a + {step})", "n a"),
    )


def _invariant(draw: Draw) -> Exercise:
    base, step = draw.number(0), draw.number()
    value = linear((step, "n"), (base, ""))
    following = linear((step, "S n"), (base, ""))
    return Exercise(
        f"forall P : nat -> Prop, P {base} -> (forall n, P n -> P (n + {step})) -> forall n, P ({value})",
        f"intros P H0 H. induction n. exact H0. replace ({following}) with ({value} + {step}) by lia. auto.",
    )


KINDS = {
    "closed_form": Kind(_closed_form, 1, 70, "Induct on n and unfold one step."),
    "mapped_sum": Kind(_mapped_sum, 1, 70, "Induct on the list and unfold one step."),
    "recurrence": Kind(_recurrence, 2, 60, "Induct on n, and use the recurrence in the step."),
    "filter": Kind(_filter, 2, 60, "Induct on the list, and split on whether its head is kept."),
    "two_maps": Kind(_two_maps, 3, 50, "Induct on the list, and compare the heads."),
    "accumulator": Kind(_accumulator, 3, 50, "Induct on n with the accumulator left general."),
    "invariant": Kind(_invariant, 3, 40, "Induct on n, and put the step in the rule's form."),
}
