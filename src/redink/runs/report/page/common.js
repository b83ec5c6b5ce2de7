// What the curves and the answers share. Data reaches the page only as text nodes, never as HTML.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

// Control characters are invisible and direction overrides reorder a line, so both are spelt out.
const HIDDEN = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]/gu;
const visible = (text) =>
  String(text).replace(HIDDEN, (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`);

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  for (const child of children) {
    if (child != null) node.append(child instanceof Node ? child : visible(child));
  }
  return node;
}

function shape(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

function number(value, digits = 3) {
  if (value == null) return "none";
  const size = Math.abs(value);
  const rounded = Number(value.toPrecision(digits));
  const text = size && (size < 1e-3 || size >= 1e6) ? rounded.toExponential() : String(rounded);
  return text.replace(/^-/, "−");
}

function signed(value) {
  const size = Math.abs(value);
  // Episodes keep four decimals, so anything smaller is rounding.
  if (size < 1e-4) return "0";
  return (value > 0 ? "+" : "−") + (size < 0.01 ? size.toPrecision(1) : size.toFixed(2));
}

function showTip(event, rows) {
  const tip = byId("tip");
  tip.replaceChildren(...rows);
  tip.hidden = false;
  const right = document.documentElement.clientWidth - tip.offsetWidth - 8;
  const below = event.clientY + 18;
  const top = below + tip.offsetHeight > innerHeight ? event.clientY - tip.offsetHeight - 12 : below;
  tip.style.left = `${Math.max(8, Math.min(event.clientX + 14, right))}px`;
  tip.style.top = `${Math.max(8, top)}px`;
}

function hideTip() {
  byId("tip").hidden = true;
}

addEventListener("scroll", hideTip, { passive: true });
