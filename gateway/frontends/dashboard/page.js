"use strict";

const POLL_MS = 2000, WINDOW_POLLS = 15, DEPTHS = 6;
const STAGES = {
  draft: ["#22c55e", "the drafter's own work"],
  drafter_transport: ["#06b6d4", "to the drafter and back, its queue included"],
  verifier_transport: ["#a855f7", "between verifier and gateway"],
  waiting: ["#94a3b8", "steps for others, and sending"],
  plan: ["#ec4899", "admitting, chunking, blocks"],
  execute: ["#3b82f6", "the target's pass"],
  commit: ["#f59e0b", "sampling and the tree walk"],
  local_draft: ["#14b8a6", "drafting in the verifier: a head, lookups or self"],
};
const $ = (id) => document.getElementById(id);
const headers = () => ($("key").value.trim() ? { authorization: `Bearer ${$("key").value.trim()}` } : {});
const fixed = (number, digits, unit = "") => (Number.isFinite(number) ? number.toFixed(digits) + unit : "–");
const percent = (share) => fixed(100 * share, 0, "%");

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

function parse(page) {
  const samples = new Map();
  for (const [, series, name, text, value] of page.matchAll(/^((\w+)(\{.*\})?) (\S+)$/gm)) {
    const pairs = [...(text ?? "").matchAll(/(\w+)="((?:[^"\\]|\\.)*)"/g)].map((m) => m.slice(1));
    samples.set(series, { name, labels: Object.fromEntries(pairs), value: Number(value) });
  }
  return { samples, time: performance.now() / 1000 };
}

function render(now, then) {
  const select = (name, labels = {}) => [...now.samples].filter(
    ([, s]) => s.name === name && Object.entries(labels).every(([k, v]) => s.labels[k] === v));
  const sum = (name, labels) => select(name, labels).reduce((total, [, s]) => total + s.value, 0);
  const growth = (name, labels) => select(name, labels).reduce((total, [series, s]) => {
    const before = then?.samples.get(series)?.value ?? 0;
    return total + (s.value < before ? s.value : s.value - before); // less: it was restarted
  }, 0);
  // While nothing runs, figures are since the start.
  const recent = then && growth("draftmesh_round_seconds_count") > 0;
  const count = recent ? growth : sum;
  const mean = (name, labels) => count(`${name}_sum`, labels) / count(`${name}_count`, labels);

  const down = select("draftmesh_up").filter(([, s]) => !s.value).map(([, s]) => s.labels.service);
  $("status").textContent = (recent ? `The last ${fixed(now.time - then.time, 0)} s` : "Since the start")
    + (down.length ? `. Not answering: ${down.join(", ")}` : "")
    + (select("draftmesh_up").length ? "" : ". This gateway alone: workers have their own metrics");

  const generated = "draftmesh_generated_tokens_total";
  $("figures").replaceChildren(...Object.entries({
    "tokens/s": fixed(then ? growth(generated) / (now.time - then.time) : NaN, 1),
    "tokens a step": fixed(count(generated) / count("draftmesh_steps_total"), 2),
    "to first token": fixed(1000 * mean("gen_ai_server_time_to_first_token_seconds"), 0, " ms"),
    "a token": fixed(1000 * mean("gen_ai_server_time_per_output_token_seconds"), 1, " ms"),
    running: sum("draftmesh_sequences", { state: "running" }),
    waiting: sum("draftmesh_sequences", { state: "waiting" }),
  }).map(([name, value]) => make("div", {}, make("b", {}, `${value}`), make("small", {}, name))));

  const stages = Object.entries(STAGES).map(
    ([stage, [colour, meaning]]) => ({ stage, colour, meaning, ms: 1000 * mean("draftmesh_stage_seconds", { stage }) }));
  const total = stages.reduce((ms, s) => ms + s.ms, 0);
  $("round").textContent = total ? `${fixed(total, 2)} ms on average` : "no rounds yet";
  $("stack").replaceChildren(...stages.map((s) => part(s.colour, s.ms / total)));
  $("stages").replaceChildren(...stages.map((s) => row(
    "td", [coloured("key", s.colour), s.stage.replace("_", " ")], fixed(s.ms, 2, " ms"),
    percent(s.ms / total), make("small", {}, s.meaning))));

  const rate = (labels) => percent(
    count("draftmesh_accepted_tokens_total", labels) / count("draftmesh_drafted_tokens_total", labels));
  const sources = new Set(select("draftmesh_drafted_tokens_total").map(([, s]) => s.labels.source));
  const depths = Array.from({ length: DEPTHS }, (_, index) => `${index + 1}`);
  $("acceptance").replaceChildren(row("th", "source", "all", ...depths), ...[...sources].sort().map(
    (source) => row("td", source, rate({ source }), ...depths.map((depth) => rate({ source, depth })))));

  const ms = (kind, source) => 1000 * count(`draftmesh_draft_${kind}_seconds_total`, { source }) / count("draftmesh_steps_total");
  const asked = new Set(select("draftmesh_draft_spent_seconds_total").map(([, s]) => s.labels.source));
  $("sources").replaceChildren(row("th", "source", "saved", "spent", "net"), ...[...asked].sort().map((source) => {
    const saved = ms("saved", source), spent = ms("spent", source);
    return row("td", source, ...[saved, spent, saved - spent].map((value) => fixed(value, 1, " ms")));
  }));

  $("cache").replaceChildren(row("th", "pool", "use", "blocks", "hits"),
    ...select("draftmesh_pool_blocks", { state: "held" }).map(([, { labels: { service, pool }, value }]) => {
      const its = { service, pool }, blocks = sum("draftmesh_pool_blocks", its);
      const cached = sum("draftmesh_pool_blocks", { ...its, state: "cached" });
      const bar = make("div", { className: "stack" }, part("#3b82f6", value / blocks), part("#3b82f666", cached / blocks));
      const hits = count("draftmesh_pool_hit_blocks_total", its) / count("draftmesh_pool_queried_blocks_total", its);
      return row("td", `${service} ${pool}`, bar, `${value + cached} of ${blocks}`, percent(hits));
    }));
}

async function poll(history) {
  try {
    const response = await fetch("metrics", { headers: headers() });
    if (response.status === 401) $("login").hidden = false;
    if (!response.ok) throw new Error(response.status === 401 ? "enter the API key" : response.statusText);
    const now = parse(await response.text());
    render(now, history[0]);
    history = [...history, now].slice(-WINDOW_POLLS);
  } catch (error) {
    $("status").textContent = `No metrics: ${error.message}`;
  }
  setTimeout(poll, POLL_MS, history);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done;) {
    const lines = (rest + piece.value).split("\n\n");
    rest = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice(6)));
  }
}

async function ask(prompt, signal) {
  const post = (path, fields) => fetch(path, {
    method: "POST", signal, headers: { ...headers(), "content-type": "application/json" },
    body: JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true }, return_sources: true }),
  });
  let response = await post("v1/chat/completions", { messages: [{ role: "user", content: prompt }] });
  if (response.status === 400 && (await response.clone().text()).includes("no chat template")) {
    response = await post("v1/completions", { prompt });
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  const sources = new Set();
  for await (const { error, choices, usage } of events(response)) {
    if (error) throw new Error(error.message);
    for (const { delta, text, source } of choices) {
      const token = make("span", {}, text ?? (delta.reasoning ?? "") + (delta.content ?? ""));
      token.dataset.source = source;
      $("answer").append(token);
      if (source && !sources.has(source)) {
        sources.add(source);
        $("legend").appendChild(make("span", {}, `drafted by ${source}`)).dataset.source = source;
      }
    }
    if (usage) {
      const tokens = usage.completion_tokens;
      $("outcome").textContent = `${tokens} tokens, ${fixed(tokens / usage.speculation.steps, 2)} a step`;
    }
  }
}

let running = null;
$("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  running = new AbortController();
  for (const id of ["answer", "legend", "outcome"]) $(id).replaceChildren();
  $("send").textContent = "Stop";
  try {
    await ask($("prompt").value, running.signal);
  } catch (error) {
    $("outcome").textContent = running.signal.aborted ? "Stopped" : error.message;
  }
  running = null;
  $("send").textContent = "Send";
});
poll([]);
