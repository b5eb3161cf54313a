"use strict";

// What drafted a token: its colour, and what it is.
const SOURCES = {
  model: ["#22c55e", "a small draft model"],
  sibling: ["#84cc16", "a smaller model of the same family"],
  self: ["#8b5cf6", "a 4-bit copy of the model"],
  mtp: ["#f97316", "a head that predicts several tokens"],
  eagle3: ["#ef4444", "an EAGLE-3 head"],
  dflash: ["#d946ef", "a DFlash head, which drafts a block at once"],
  dspark: ["#be185d", "a DSpark head, which drafts a block at once"],
  assistant: ["#b45309", "the model's assistant head"],
  suffix: ["#06b6d4", "a lookup of what followed the same words before"],
  recycle: ["#eab308", "a lookup of the model's earlier choices after the same token"],
  ngram: ["#3b82f6", "a lookup of n-grams in the prompt and the answer"],
  prediction: ["#ec4899", "the request's prediction"],
  lookup: ["#0e7490", "the lookups, when they found nothing to draft"],
  drafter: ["#15803d", "the drafter service, when it sent nothing"],
};
const sourceOf = (name) => (Object.hasOwn(SOURCES, name) ? SOURCES[name] : ["#64748b", "another drafter"]);

const $ = (id) => document.getElementById(id);
const fixed = (number, digits, unit = "") => (Number.isFinite(number) ? number.toFixed(digits) + unit : "–");
const percent = (share) => fixed(100 * share, 0, "%");

// fetch refuses a header that is not Latin-1. No key has a comma, so such a key stays wrong.
const typedKey = () => $("key").value.trim().replace(/[^!-~]/g, ",");
const headers = () => (typedKey() ? { authorization: `Bearer ${typedKey()}` } : {});
const keyProblem = () => (typedKey() ? "the API key is wrong" : "enter the API key");

// Strings become text nodes, so no answer or label is ever read as HTML.
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function coloured(className, background, width = "") {
  const element = make("span", { className });
  Object.assign(element.style, { background, width });
  return element;
}

const row = (cell, ...cells) => make("tr", {}, ...cells.map((c) => make(cell, {}, ...[c].flat())));
const part = (colour, share) => coloured("", colour, `${100 * share || 0}%`);
