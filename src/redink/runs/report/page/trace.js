// What happened when a program ran, beside its text. Pointing at a step outlines the code that caused it.

function drawStep({ text, start, end, value, note }, pieces) {
  const tone = value < 0 ? "blame" : value > 0 ? "praise" : "";
  const step = element("li", tone, text, note ? element("div", "remark", note) : null);
  const own = pieces.filter((piece) => piece.text && start <= piece.start && piece.end <= end);
  const point = (on) => own.forEach((piece) => piece.node.classList.toggle("pointed", on));
  step.onpointerenter = () => point(true);
  step.onpointerleave = () => point(false);
  return step;
}

function withTrace(text, answer, pieces) {
  if (!answer.trace?.length) return text;
  const steps = element("ol", "", ...answer.trace.map((step) => drawStep(step, pieces)));
  return element("div", "traced", text, element("div", "trace", element("p", "label", "Trace"), steps));
}
