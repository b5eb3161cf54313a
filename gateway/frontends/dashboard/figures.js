const RATE_SECONDS = 3, DEPTHS = ["1", "2", "3", "4", "5", "6"];
const STAGES = {
  draft: ["#22c55e", "the drafter's own work"],
  drafter_transport: ["#06b6d4", "to the drafter and back, its queue included"],
  verifier_transport: ["#a855f7", "between verifier and gateway"],
  waiting: ["#94a3b8", "steps for others, and sending"],
  plan: ["#ec4899", "admitting, chunking, blocks"],
  execute: ["#3b82f6", "the target's pass"],
  commit: ["#f59e0b", "sampling and the tree walk"],
  local_draft: ["#14b8a6", "drafting in the verifier: a head, lookups, a sibling or self"],
};
const GENERATED = "draftmesh_generated_tokens_total";

// In these functions, `now` has the last scrape's samples, and `counted` the counters over the span that is shown.
const mean = (counted, name, labels) => total(counted, `${name}_sum`, labels) / total(counted, `${name}_count`, labels);
const valuesOf = (label, samples) => [...new Set(samples.map((sample) => sample.labels[label]))].sort();
const named = (source) => [coloured("key", sourceOf(source)[0]), make("span", { title: sourceOf(source)[1] }, source)];

function showFigures(now, counted, latest) {
  // Under `serve` the verifiers count sequences. A gateway alone knows only its own.
  const sequences = (state) => (select(now, "draftmesh_up").length
    ? select(now, "draftmesh_sequences", { state }) : select(now, `vllm:num_requests_${state}`));
  const ifKnown = (number) => (sequences("running").length ? number : NaN);
  const count = (state) => fixed(ifKnown(sequences(state).reduce((sum, sample) => sum + sample.value, 0)), 0);
  $("figures").replaceChildren(...Object.entries({
    "tokens/s": fixed(ifKnown(total(latest.samples, GENERATED) / latest.seconds), 1),
    "tokens a step": fixed(total(counted, GENERATED) / total(counted, "draftmesh_steps_total"), 2),
    "to first token": fixed(1000 * mean(counted, "gen_ai_server_time_to_first_token_seconds"), 0, " ms"),
    "a token": fixed(1000 * mean(counted, "gen_ai_server_time_per_output_token_seconds"), 1, " ms"),
    running: count("running"),
    waiting: count("waiting"),
  }).map(([name, value]) => make("div", {}, make("b", {}, value), make("small", {}, name))));
}

function showStages(counted) {
  const rounds = total(counted, "draftmesh_round_seconds_count");
  const stages = Object.entries(STAGES).map(([stage, [colour, meaning]]) => (
    { stage, colour, meaning, ms: 1000 * total(counted, "draftmesh_stage_seconds_sum", { stage }) / rounds }));
  const whole = stages.reduce((ms, s) => ms + s.ms, 0);
  $("round").textContent = whole ? `${fixed(whole, 2)} ms on average` : "no rounds to show";
  $("stack").replaceChildren(...stages.map((s) => part(s.colour, s.ms / whole)));
  $("stages").replaceChildren(...stages.map((s) => row(
    "td", [coloured("key", s.colour), s.stage.replace("_", " ")], fixed(s.ms, 2, " ms"),
    percent(s.ms / whole), make("small", {}, s.meaning))));
}

function showSources(now, counted) {
  const rate = (labels) => percent(
    total(counted, "draftmesh_accepted_tokens_total", labels) / total(counted, "draftmesh_drafted_tokens_total", labels));
  $("acceptance").replaceChildren(row("th", "source", "all", ...DEPTHS),
    ...valuesOf("source", select(now, "draftmesh_drafted_tokens_total")).map(
      (source) => row("td", named(source), rate({ source }), ...DEPTHS.map((depth) => rate({ source, depth })))));

  const seconds = (kind) => `draftmesh_draft_${kind}_seconds_total`;
  $("sources").replaceChildren(row("th", "source", "saved", "spent", "net"),
    ...valuesOf("source", select(now, seconds("spent"))).map((source) => {
      // The passes of the verifiers that have the source: another service's count may have begun at another time.
      const passes = valuesOf("service", select(now, seconds("spent"), { source })).reduce(
        (sum, service) => sum + total(counted, "draftmesh_step_rows_count", { service }), 0);
      const [saved, spent] = ["saved", "spent"].map((kind) => 1000 * total(counted, seconds(kind), { source }) / passes);
      return row("td", named(source), ...[saved, spent, saved - spent].map((ms) => fixed(ms, 1, " ms")));
    }));
}

function showCache(now, counted) {
  $("cache").replaceChildren(row("th", "pool", "use", "blocks", "hits"),
    ...select(now, "draftmesh_pool_blocks", { state: "held" }).map(({ labels: { service, pool }, value }) => {
      const its = { service, pool }, blocks = total(now, "draftmesh_pool_blocks", its);
      const cached = total(now, "draftmesh_pool_blocks", { ...its, state: "cached" });
      const bar = make("div", { className: "stack" }, part("#3b82f6", value / blocks), part("#3b82f666", cached / blocks));
      const hits = total(counted, "draftmesh_pool_hit_blocks_total", its) / total(counted, "draftmesh_pool_queried_blocks_total", its);
      return row("td", `${service} ${pool}`, bar, `${value + cached} of ${blocks}`, percent(hits));
    }));
}

function showModels(models) {
  $("models").replaceChildren(row("th", "name", "context"), ...models.map(({ name, generates, device, kernels, context }) => {
    const about = context ? `${generates ? "generates" : "embeds or reranks"} on ${device}, ${kernels} kernels` : "no verifier is ready";
    return row("td", [name, make("small", {}, about)], fixed(context, 0));
  }));
}

function showStatus(text, isProblem) {
  $("status").textContent = text;
  $("status").classList.toggle("problem", isProblem);
}

function showAll(now, counted, latest, models) {
  showFigures(now, counted, latest);
  showStages(counted);
  showSources(now, counted);
  showCache(now, counted);
  showModels(models);
}

function showMetrics(now, intervals, models) {
  // While nothing runs, figures are since the start.
  const recent = intervals.last(WINDOW_SECONDS), isBusy = total(recent.samples, "draftmesh_round_seconds_count") > 0;
  showAll(now, isBusy ? recent.samples : now, intervals.last(RATE_SECONDS), models);
  const services = select(now, "draftmesh_up"), down = valuesOf("service", services.filter(({ value }) => !value));
  showStatus((isBusy ? `The last ${fixed(recent.seconds, 0)} s` : "Since the start")
    + (models.length > 1 ? ", for all models" : "")
    + (down.length ? `. Not answering: ${down.join(", ")}` : "")
    + (services.length ? "" : ". This gateway alone: workers have their own metrics"), down.length > 0);
}

// The last figures would pass for the present ones.
function showNoMetrics(reason) {
  showAll([], [], { samples: [] }, []);
  showStatus(`No metrics: ${reason}`, true);
}
